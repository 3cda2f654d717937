"""On simulated fleets: python benchmarks/burn.py verdicts|report [FOLDER]

`verdicts` counts how often a slow GPU is named, and how often a healthy fleet is not passed.
`report` times a report on 1,000 nodes and over 100,000 results, beside the bare parsing of the same files.
Its page stays in FOLDER, if one is given.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/helpers"))

from fleets import PORTS, Fleet, detection

from linproof.hardware.readings import ClockEvent

FLEETS = {4: 4000, 8: 4000, 64: 2000, 1000: 500}
PARSE = "import glob, json, sys; [json.load(open(name)) for name in glob.glob(sys.argv[1] + '/sitting-*/*/*.json')]"


def verdicts():
    cases = [(gpus, scatter, range(count)) for gpus, count in FLEETS.items() for scatter in (0.01, 0.03)]
    with ProcessPoolExecutor() as pool:
        for (gpus, scatter, seeds), rates in zip(cases, pool.map(detection, *zip(*cases, strict=True)), strict=True):
            print(f"{gpus} GPUs, {scatter:.0%} between boards, {len(seeds)} fleets of each kind:", end=" ")
            print("slow GPU failed in {:.1%}, others not passed in {:.2%}".format(*rates), flush=True)


def write_campaign(folder):
    fleet = Fleet(8000)
    slow, hot, wrong = (fleet.units[place][1] for place in (1093, 3330, 6421))
    fleet.speeds[slow] = 0.88

    def warming(run, number):
        warmth = min(number / 7, 1)
        state = {"temperature": 62 + 24 * warmth, "clock_events": ClockEvent.SW_THERMAL * (warmth > 0.5)}
        return state | {name: getattr(run, name) * (1 - 0.2 * warmth**2) for name in ("rate", "clock_mhz", "watts")}

    fleet.fault(lambda run: run.gpu == hot, warming)
    fleet.fault(lambda run: run.gpu == wrong, lambda _, number: {"digest": "f" * 64} if number == 7 else {})
    fleet.fault(lambda run: "node0642" in run.hosts and run.port == PORTS[1], lambda *_: {"rate": 11.4})
    print(f"{len(fleet.burn(8, joint_rounds=3).runs):,} results", flush=True)
    fleet.save(folder)


def measure(command):
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, 1)
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def report(kept=None):
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, since a child's peak memory counts what it inherits.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_campaign, folder).result()
        outputs = [f"--{kind}={kept or folder}/report.{kind}" for kind in ("html", "json")]
        commands = {
            "text, JSON and page": [sys.executable, "-m", "linproof", "report", folder, *outputs],
            "text": [sys.executable, "-m", "linproof", "report", folder],
            "json.load alone": [sys.executable, "-c", PARSE, folder],
        }
        rounds = [list(map(measure, commands.values())) for _ in range(3)]
        for name, runs in zip(commands, zip(*rounds, strict=True), strict=True):
            seconds, megabytes = zip(*runs, strict=True)
            print(f"{name}: median {statistics.median(seconds):.1f} s, at most {max(megabytes):.0f} MB")
        print(f"the page: {Path(kept or folder, 'report.html').stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    {"verdicts": verdicts, "report": report}[sys.argv[1]](*sys.argv[2:])
