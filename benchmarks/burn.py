"""On simulated fleets: python benchmarks/burn.py verdicts | store NODES [FOLDER] | report FOLDER

`verdicts` counts how often a slow GPU is named, and how often a healthy fleet is not passed.
`store` runs a real burn of 24 hours on simulated agents and a simulated clock, and then does what `report` does.
The campaign and its page stay in FOLDER, if one is given. 1,000 nodes need 6 GB there.
`report` times a report on that campaign, beside the bare parsing of the same files.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/helpers"))

from fleets import detection
from msgspec.structs import replace
from simulated_agents import Servers, simulating

import linproof
from linproof.hardware.readings import ClockEvent

FLEETS = {4: 4000, 8: 4000, 64: 2000, 1000: 500}
PARSE = "import glob, json, sys\nfor name in glob.glob(sys.argv[1] + '/sitting-*/*/*.json'): json.load(open(name))"


def verdicts():
    cases = [(gpus, scatter, range(count)) for gpus, count in FLEETS.items() for scatter in (0.01, 0.03)]
    with ProcessPoolExecutor() as pool:
        for (gpus, scatter, seeds), rates in zip(cases, pool.map(detection, *zip(*cases, strict=True)), strict=True):
            print(f"{gpus} GPUs, {scatter:.0%} between boards, {len(seeds)} fleets of each kind:", end=" ")
            print("slow GPU failed in {:.1%}, others not passed in {:.2%}".format(*rates), flush=True)


def burn_for_a_day(nodes, folder):
    """Burn a fleet with a slow GPU, a hot one, one wrong answer and a bad port."""
    fleet = Servers(nodes)
    slow, hot, wrong = (fleet.units[int(share * 8 * nodes)][1] for share in (0.14, 0.42, 0.8))
    fleet.speeds[slow], bad_host = 0.88, fleet.hosts[int(0.64 * nodes)]

    def with_faults(made, seconds):
        if made.gpus == (hot,) and made.test == "linpack":
            warmth = min(seconds / 40_000, 1)
            share, events = 1 - 0.2 * warmth**2, ClockEvent.SW_THERMAL * (warmth > 0.5)
            state = replace(made.conditions, temperature=62 + 24 * warmth, clock_mhz=1700 * share, clock_events=events)
            return replace(made, value=made.value * share, conditions=state)
        if made.gpus == (wrong,) and made.variant == "bf16" and 50_000 < seconds < 51_300:
            return replace(made, digest="f" * 64)
        return replace(made, value=11.4) if made.detail == "mlx5_1" and bad_host in made.hosts else made

    with simulating(fleet, with_faults):
        found = linproof.burn(hosts=",".join(fleet.hosts), duration="24h", out=folder, html=f"{folder}/burn.html")
    files = [each.stat().st_size for each in Path(folder).rglob("*") if each.is_file()]
    print(f"{found.campaigns[0].runs:,} results in {len(files):,} files of {sum(files) / 1e9:.2f} GB together")
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(f"burn, with the simulation and the page: {megabytes:.0f} MB")
    failures = (f"{each.id} on {each.subject}" for each in found.findings if each.severity == "fail")
    print("failures:", *failures, sep="\n  ", flush=True)


def store(nodes, kept=None):
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, since a child's peak memory counts what it inherits.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(burn_for_a_day, int(nodes), kept or folder).result()
        report(kept or folder)


def measure(command):
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, 1)
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def report(folder):
    outputs = [f"--{kind}={folder}/report.{kind}" for kind in ("html", "json", "csv")]
    commands = {
        "text, JSON, CSV and page": [sys.executable, "-m", "linproof", "report", folder, *outputs],
        "json.load alone": [sys.executable, "-c", PARSE, folder],
    }
    for name, command in commands.items():
        print("{}: {:.1f} s, {:.0f} MB".format(name, *measure(command)), flush=True)
    print(f"the page: {Path(folder, 'report.html').stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    {"verdicts": verdicts, "store": store, "report": report}[sys.argv[1]](*sys.argv[2:])
