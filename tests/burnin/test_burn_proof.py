"""Real burns over the stand-in driver that are killed, resumed, unwatched or held to a policy."""

import json
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from burns import burning, failures, send, stored, stored_runs
from nodes import TINY, Node, policy, requirement, unmet
from support import ON_CPU, TESTS, document, finding, linproof, wait_for

from linproof.core.messages import module_command

pytestmark = pytest.mark.slow

BUSY = {"UtilizationRates": {"gpu": 99}}
HOT = {"CurrentClocksEventReasons": 0x48, "TemperatureV": {"temperature": 91}}
NAP = ("--", "sleep", "0.2")
PF_FORKNOEXEC = 0x40
# In two parts, so that a scanner of repositories does not take them for real ones.
TOKEN, PASSWORD = "hf_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0iL3o", "Tr0ub" + "4dor&3"


def uuid(index):
    return f"GPU-{index}0000000-aaaa"


def burnt(node, *options, status=0, env=None):
    with burning("--here", *options, env=node.env | (env or {})) as burn:
        return burn.report(status)


def has_stored(text):
    return any(text in each for each in stored().values())


def agents(burn):
    """Return the parent's pid for each process that runs `linproof.cluster`: the agents and their own children."""
    parents = {}
    for pid in burn.pids():
        with suppress(OSError):
            stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            # Between fork and exec, the site's command still has its agent's command line.
            if int(stat[6]) & PF_FORKNOEXEC:
                continue
            if Path(f"/proc/{pid}/cmdline").read_text().split("\0")[1:-1] == module_command("linproof.cluster")[1:]:
                parents[pid] = int(stat[1])
    return parents


def sensors(burn):
    """Return the pids of the sensors. Under a site's command, no other child of an agent runs its program."""
    parents = agents(burn)
    return [pid for pid, parent in parents.items() if parent in parents]


@pytest.mark.parametrize(("floor", "expected"), [(1e-6, []), (1e6, ["failed"])])
def test_a_burn_measures_the_policys_floors(floor, expected):
    keys = ("host_bandwidth", "peer_bandwidth", "memory_bandwidth")
    text = "[gpu]\n" + "".join(f"{key} = {{ fail = {floor} }}\n" for key in keys)
    text += f"[node]\nall_reduce_bandwidth = {{ fail = {floor} }}"
    # The least memory at which an all-reduce is large enough to fail a floor.
    gpu = BUSY | {"bytes": 2 << 30}
    report = burnt(Node(gpu, gpu).with_cupy(), "--duration=3s", policy(text), *NAP, status=len(expected))
    names = ["all-reduce", "host-bandwidth", "memory-bandwidth", "peer-bandwidth"]
    assert unmet(report) == [f"{name} {status}" for name in names for status in expected]
    assert all(requirement(report, name)["measured"].endswith(" GB/s") for name in names)


def test_a_finished_burn_that_is_resumed_with_a_stricter_policy_is_held_to_it():
    node = Node(BUSY | TINY).with_cupy()
    assert burnt(node, "--duration=3s", *NAP)["verdict"] == "passed"
    floor = policy("[gpu]\nhost_bandwidth = { fail = 1e-6 }")
    shown_by = requirement(document("report", "out", floor, status=1), "host-bandwidth")["command"]
    assert node.linproof(*shown_by.split()[1:], "--here").returncode == 0
    assert requirement(document("report", "out"), "host-bandwidth")["status"] == "met"

    report = burnt(node, "--resume", policy('[node]\ndriver = "570"'), status=1)
    assert unmet(report) == unmet(document("report", "out", status=1)) == ["driver-version failed"]


@pytest.mark.parametrize(("visible", "expected"), [("0,1,2,3", []), ("2", ["gpu-count not-shown"])])
def test_a_burn_of_one_visible_gpu_does_not_show_the_policys_four(visible, expected):
    options, env = ("--duration=3s", policy("[node]\ngpus = 4"), *NAP), {"CUDA_VISIBLE_DEVICES": visible}
    assert unmet(burnt(Node(*[BUSY] * 4).with_solver(), *options, status=len(expected), env=env)) == expected


@pytest.mark.parametrize("has_crashed", [True, False])
def test_a_burn_that_is_killed_and_resumed_forgets_nothing(has_crashed):
    node = Node(BUSY, BUSY, BUSY).with_solver()
    # It cannot finish before the kill, and still stores telemetry every two seconds.
    with burning("--here", "--resume", "--duration=8m", *NAP, env=node.env) as burn:
        wait_for(stored_runs)
        if has_crashed:
            node.become(BUSY, BUSY | {"TotalEccErrors 1 0": 7}, BUSY)
        wait_for(lambda: has_stored(", 0, 7, " if has_crashed else '"trace"'))
        send(burn.pids(), signal.SIGKILL)
    if has_crashed:
        node = Node(BUSY, BUSY).with_solver()
        node.write({"proc/sys/kernel/random/boot_id": "second"})
    report = burnt(node, "--resume", "--duration=10s", *NAP, status=int(has_crashed))
    found = [(each.split()[0], each.partition(" GPU-")[2][:1]) for each in failures(report)]
    assert found == [("ecc-uncorrected", "1"), ("gpus-missing", "2"), ("node-restarted", "")] * has_crashed
    assert [len(each["restarted"]) for each in report["campaigns"][0]["interruptions"]] == [has_crashed]


@pytest.mark.timing
@pytest.mark.parametrize("had_crashed", [True, False])
def test_a_node_that_was_silent_when_the_job_was_cancelled_had_no_clean_stop(had_crashed):
    node, options = Node(), ("--device=cpu", "--resume", "--duration=12s", *NAP)
    with burning("--here", *options, env=node.env) as burn:
        wait_for(stored_runs)
        if had_crashed:
            send(wait_for(lambda: agents(burn)), signal.SIGSTOP)
            time.sleep(8)
        burn.process.terminate()
        burn.ending()
    node.write({"proc/sys/kernel/random/boot_id": "second"})
    report = burnt(node, *options, status=int(had_crashed))
    assert [each.split()[0] for each in failures(report)] == ["node-restarted"] * had_crashed


@pytest.mark.timing
def test_a_command_that_ends_once_and_then_hangs_fails():
    script = "if [ -e once ]; then sleep 600; fi; touch once"
    report = burnt(Node(BUSY).with_solver(), "--duration=6s", "--", "sh", "-c", script, status=1)
    assert (unmet(report), len(stored_runs())) == (["command-runs failed"], 1)
    assert finding(report, "command-hung")["severity"] == "fail"


def test_sensors_that_die_are_started_again_and_see_the_slowdown():
    node = Node(BUSY, BUSY).with_solver()
    with burning("--here", "--duration=1h", *NAP, env=node.env) as burn:
        wait_for(stored_runs)
        send(wait_for(lambda: sensors(burn)), signal.SIGKILL)
        node.become(BUSY, BUSY | HOT)
        wait_for(lambda: has_stored("gpu-throttled"))
        node.become(BUSY, BUSY)
        report = burn.report(1)
    assert [(each.split()[0], each.split()[-1]) for each in failures(report)] == [("gpu-throttled", uuid(1))]
    assert finding(report, "sensors-ended")["severity"] == "warn"


@pytest.mark.timing
def test_sensors_that_stand_still_leave_the_burn_incomplete():
    node = Node(BUSY).with_solver()
    with burning("--here", "--duration=16s", *NAP, env=node.env) as burn:
        wait_for(stored_runs)
        send(wait_for(lambda: sensors(burn)), signal.SIGSTOP)
        report = burn.report(1)
    assert (report["verdict"], unmet(report)) == ("incomplete", ["sensors not-shown"])


@pytest.mark.parametrize(
    ("gpu", "codes", "expected"),
    [
        ({}, [], []),
        ({}, [31], []),
        pytest.param({}, [48], ["xids failed"], marks=pytest.mark.timing),
        ({"RegisterEvents": None}, [], ["xids not-shown"]),
    ],
)
def test_without_the_kernels_log_xids_come_from_nvmls_events(gpu, codes, expected):
    node = Node(BUSY | gpu).with_solver()
    (node.root / "dev/kmsg").unlink()
    with burning("--here", "--duration=4s", *NAP, env=node.env) as burn:
        wait_for(stored_runs)
        node.become(BUSY | gpu | {"xids": codes})
        report = burn.report(len(expected))
    assert [each for each in unmet(report) if each.startswith("xids")] == expected
    assert [each["uuid"] for each in report["pull"]] == [uuid(0)] * (codes == [48])


def leaks(*texts):
    files = (path for path in Path().rglob("*") if path.is_file() and path.name != "heard")
    everything = "".join((*texts, *(path.read_text(errors="replace") for path in files)))
    return [each for each in (TOKEN, PASSWORD[:9]) if each in everything]


def with_credentials(script):
    return ("--", "env", f"HF_TOKEN={TOKEN}", sys.executable, "-S", "-c", script, f"--password={PASSWORD}")


NOTE = "import os, sys; print(os.environ['HF_TOKEN'], sys.argv[1], file=open('heard', 'a'))"


def test_credentials_reach_the_command_and_no_file_and_a_resume_has_them():
    output = []
    for options in (("--duration=3s", *with_credentials(NOTE)), ("--resume", "--duration=6s")):
        Path("heard").unlink(missing_ok=True)
        done = linproof("burn", "--out=out", "--json=report.json", "--html=page.html", *ON_CPU, *options)
        assert done.returncode == 0, done.stdout + done.stderr
        assert set(Path("heard").read_text().splitlines()) == {f"{TOKEN} --password={PASSWORD}"}
        output += done.stdout, done.stderr
    assert (leaks(*output), "HF_TOKEN=***" in Path("page.html").read_text()) == ([], True)
    assert [path.stat().st_mode & 0o077 for path in Path("state").rglob("command-keys/*")] == [0]

    shutil.rmtree("state")
    refused = linproof("burn", "--out=out", "--resume", "--duration=9s", *ON_CPU)
    assert (refused.returncode, "Give the command again" in refused.stderr) == (2, True)
    again = linproof("burn", "--out=out", "--resume", "--duration=9s", *ON_CPU, *with_credentials(NOTE))
    assert (again.returncode, leaks(refused.stderr, again.stdout, again.stderr)) == (0, [])


def test_what_a_failing_command_prints_is_masked():
    script = "import os, sys; sys.exit('denied: ' + os.environ['HF_TOKEN'] + ' ' + sys.argv[1].partition('=')[2])"
    done = linproof("burn", "--out=out", "--duration=1h", "--html=page.html", *ON_CPU, *with_credentials(script))
    assert (done.returncode, "denied: *** ***" in done.stdout, leaks(done.stdout, done.stderr)) == (1, True, [])


@pytest.mark.parametrize("is_masked_first", [False, True])
def test_a_campaign_of_format_1_shows_no_credential_and_resumes(is_masked_first):
    shutil.copytree(TESTS / "stored/command-campaign-format-1", "out")
    for path in Path("out").rglob("*.json"):
        path.write_text(path.read_text().replace("@TOKEN@", TOKEN).replace("@PASSWORD@", PASSWORD))
    done = linproof("report", "out", "--json=report.json", "--html=page.html")
    shown = "".join((done.stdout, Path("report.json").read_text(), Path("page.html").read_text()))
    assert (done.returncode, "HF_TOKEN=***" in shown, TOKEN in shown, PASSWORD[:9] in shown) == (0, True, False, False)

    if is_masked_first:
        assert (linproof("burn", "--out=out", "--resume").returncode, leaks()) == (0, [])
    linproof("burn", "--out=out", "--resume", "--duration=3s", *ON_CPU)
    assert set(Path("heard").read_text().splitlines()) == {f"{TOKEN} --password={PASSWORD}"}
    assert (leaks(), json.loads(Path("out/campaign.json").read_text())["command"][1]) == ([], "HF_TOKEN=***")
