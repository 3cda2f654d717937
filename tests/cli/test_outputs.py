"""No output destroys a file: an option replaces only what is empty or its own, and a refused run touches nothing."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from fleets import Fleet, saved
from long_job import running
from nodes import SMALL, Node
from quick_commands import CAMPAIGN, LOG, QUICK, STORED
from running import measurements_of
from support import (
    BIN,
    LINPROOF,
    ON_CPU,
    XHPL,
    command,
    finding,
    hydra,
    in_process,
    linproof,
    strict_json,
    wait_for,
    write_dat,
)

from linproof import LinproofError, UsageError
from linproof.cli.applications import linproof_application
from linproof.cli.run_files import ReportDevice, RunJson
from linproof.core.outputs import Destination
from linproof.core.overwriting import json_kind
from linproof.hardware.machine import Gpu
from linproof.health.site_policy import site_policy
from linproof.hpl.events import RunDocument
from linproof.hpl.options import RunOptions
from linproof.workloads.linpack import ShortSolve

HEALTHMON = BIN / "nvidia-healthmon"
MINE = "#!/bin/sh\nsrun xhpl\n"
ARGUMENTS = QUICK | {
    "run": ("--size=20", *ON_CPU),
    "tune": ("--size=20", *ON_CPU),
    "bench": ("gemm", "--precision=fp32", "--duration=0.01s", *ON_CPU),
    "usage": (),
    "burn": ("--out=out", "--duration=1s", *ON_CPU, "--", "true"),
    "monitor": ("--once",),
}
JSON_COMMANDS = [name for name in ARGUMENTS if name != "monitor"]
OPTIONS = [
    *((name, "--json") for name in JSON_COMMANDS),
    *(("results", "--csv"), ("report", "--html"), ("burn", "--html"), ("monitor", "--textfile")),
    *(("report", "--csv"), ("burn", "--csv")),
]


@pytest.fixture(autouse=True)
def a_log(own_folder_and_no_job):
    Path("log").write_text(LOG)


def files():
    """Return the state of each file here, with enough detail to show even a rewrite of the same content."""

    def state(path):
        status = path.lstat()
        return path.is_dir() or (status.st_ino, status.st_mtime_ns, path.is_file() and path.read_bytes())

    return {str(path): state(path) for path in Path().rglob("*") if path.parts[0] != "node"}


@contextmanager
def untouched():
    before = files()
    yield
    assert files() == before


def refusal(name, *options):
    with untouched():
        status, said = in_process(name, *options, *ARGUMENTS[name])
    assert (status, "Fix:" in said) == (2, True), said
    return said


def succeeds(name, *options):
    if name in QUICK:
        status, said = in_process(name, *options, *QUICK[name])
        return status in (0, 1) and not said
    shutil.rmtree("out", ignore_errors=True)
    env = Node({}).env if name in ("usage", "monitor") else None
    done = linproof(name, *options, *ARGUMENTS[name], env=env)
    return done.returncode in (0, 1) and "bad-usage" not in done.stderr and "overwrite" not in done.stderr


def stored_json(name):
    return STORED / f"{'report' if name == 'burn' else name}-format-1.json"


def may_replace(text, name="results", flag="--json"):
    Path("target").write_text(text)
    said = in_process(name, f"{flag}=target", *QUICK[name])[1]
    assert (Path("target").read_text() == text) == bool(said), said
    return not said


def test_every_option_that_writes_a_file_is_tested_here():
    import typer

    commands = typer.main.get_command(linproof_application(None)).commands
    inputs = {"--dat", "--gmond-conf", "--hostfile", "--kernel-log", "--machine", "--policy"}
    found = {
        (name, option.opts[0])
        for name, each in commands.items()
        for option in each.params
        if option.metavar == "FILE" and option.opts[0] not in inputs
    }
    # test_trace_option.py has the same tests for --trace.
    assert found == {*OPTIONS, ("run", "--trace"), ("plan", "--trace")}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "flag"), OPTIONS)
def test_an_option_replaces_an_empty_file_and_its_own_but_not_the_users(name, flag):
    target = Path("target")
    target.write_text(MINE)
    said = refusal(name, f"{flag}=target")
    assert f"target: {flag} would overwrite it, but it is not the " in said

    target.write_text("")
    for _ in ("empty", "its own"):
        before = target.stat().st_mtime_ns
        assert succeeds(name, f"{flag}=target")
        assert (target.stat().st_mtime_ns != before, target.stat().st_size > 0) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize("name", JSON_COMMANDS)
def test_among_the_files_of_release_0_1_a_command_replaces_only_its_own_json(name):
    for other in (*STORED.glob("*.*"), CAMPAIGN / "campaign.json", CAMPAIGN / "sitting-1/0000/0000000.json"):
        if other != stored_json(name):
            shutil.copy(other, "target")
            assert "would overwrite it" in refusal(name, "--json=target"), other
    shutil.copy(stored_json(name), "target")
    assert succeeds(name, "--json=target")
    assert Path("target").read_text() != stored_json(name).read_text()


def test_a_forgotten_file_name_destroys_no_file():
    Path("job.sh").write_text(MINE)
    for name in ("a.out", "b.out"):
        Path(name).write_text(LOG)
    write_dat()
    with untouched():
        for line in ("results --json a.out b.out", "doctor --json a.out job.sh", "run --json HPL.dat"):
            done = linproof(*line.split())
            assert (done.returncode, done.stdout, "fix: Name a new file after --json" in done.stderr) == (2, "", True)
    assert linproof("results", "--json", "all.json", "a.out", "b.out").returncode == 0


def test_json_that_somebody_else_wrote_or_added_to_is_kept():
    own = stored_json("results").read_text()
    fields = json.loads(own)
    others = (
        '{"results": [], "findings": []}',
        '{"format": 1, "version": "2.0", "results": []}',
        json.dumps(fields | {"signed": "A. N. Other"}),
        json.dumps(fields | {"format": 2}),
        own + own,
        own + LOG,
        LOG + own,
        own[:-20],
        '{"format": 1, "version": "0.1.0", "results": ' + "[" * 100_000 + "}",
        "\n",
    )
    assert [may_replace(text) for text in others] == [False] * len(others)
    assert may_replace(own)
    assert may_replace(json.dumps(fields | {"findings": ["gr\udcf6\udcdfe \\ud"]}))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "other"), [("check", "report"), ("report", "check")])
def test_megabytes_of_requirements_do_not_hide_whose_json_it_is(name, other):
    requirements = [{"requirement": "level", "pull": [], "status": "met"}] * 50_000
    opening = {"format": 1, "version": "0.2.0", "verdict": "passed", "requirements": requirements}
    text = json.dumps(opening | json.loads(stored_json(name).read_text()), indent=2)
    assert (may_replace(text, other), may_replace(text, name)) == (False, True)


@pytest.mark.parametrize(("name", "flag"), [("results", "--json"), ("results", "--csv"), ("report", "--html")])
def test_a_huge_file_is_judged_without_reading_it(name, flag):
    assert succeeds(name, f"{flag}=huge")
    with open("huge", "r+b") as file:
        file.seek(1 << 38)
        file.write(b"}\n")
    began = time.process_time()
    assert in_process(name, f"{flag}=huge", *QUICK[name])[0] == 2
    assert time.process_time() - began < 2
    os.unlink("huge")


@pytest.mark.slow
def test_the_json_of_a_hundred_thousand_tests_is_recognized_quickly():
    fields = json.loads(stored_json("run").read_text())
    results = ",".join([json.dumps(fields["results"][0])] * 100_000)
    Path("run.json").write_text(json.dumps(fields | {"results": "HERE"}).replace('"HERE"', f"[{results}]"))
    began = time.process_time()
    assert RunJson("run.json").is_file
    assert time.process_time() - began < 3
    os.unlink("run.json")


def test_one_commands_other_output_is_kept():
    assert succeeds("results", "--csv=table", "--json=document")
    assert "is not the CSV" in refusal("results", "--csv=document")
    assert "is not the JSON" in refusal("results", "--json=table")
    table = Path("table").read_text()
    others = (table + table, table.replace("best", "best,note"), "n,gflops\n1000,2\n")
    assert [may_replace(text, flag="--csv") for text in (*others, table.replace("1000", "9"))] == [0, 0, 0, 1]


@pytest.mark.slow
def test_somebody_elses_page_is_kept():
    assert succeeds("report", "--html=page")
    page = Path("page").read_text()
    others = (page.replace("<title>Burn-in", "<title>Our burn-in"), page + LOG, "<!DOCTYPE html>\n<html></html>\n")
    own = page.replace("<body>", "<body><p>An earlier body")
    assert [may_replace(text, "report", "--html") for text in (*others, own)] == [0, 0, 0, 1]


OLD_LOG = (
    "GPU  model  serial   PCI           health\n0    H100   1650000  0000:e0:00.0  passed\n\n"
    "Passed: 21 checks passed, 50 skipped, on n1 (--verbose says why).\n"
)
NEW_LOG = "requirement  required  measured  status\ngpus         1         1         met\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "is_own"),
    [
        ("", True),
        (OLD_LOG, True),
        ("error: n1: The driver is stuck.\n\nFailed: 1 failure, 1 check passed, 0 skipped, on n1.\n", True),
        ("No GPU was checked: 0 checks passed, 1,003 skipped (--verbose says why).\n", True),
        (NEW_LOG, True),
        (MINE, False),
        (OLD_LOG + OLD_LOG, False),
        (OLD_LOG + LOG, False),
        (LOG + OLD_LOG, False),
        (NEW_LOG + NEW_LOG, False),
        ("error: the job failed\n", False),
    ],
)
def test_healthmon_replaces_only_the_log_of_one_check(text, is_own):
    Path("health.log").write_text(text)
    done = command(HEALTHMON, "-l", "health.log", env=Node({}).env)
    assert (done.returncode, Path("health.log").read_text()) == ((0, done.stdout) if is_own else (2, text))


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("-v",)])
@pytest.mark.parametrize("gpus", [(), ({}, {"lost": True})])
def test_healthmon_knows_the_log_that_it_writes_today(gpus, options):
    node = Node(*gpus)
    for _ in ("new", "its own"):
        done = command(HEALTHMON, *options, "-l", "health.log", env=node.env)
        assert Path("health.log").read_text() == done.stdout != ""


def test_a_link_is_judged_by_its_target_and_stays_a_link():
    Path("job.sh").write_text(MINE)
    os.symlink("job.sh", "soft")
    os.link("job.sh", "hard")
    os.symlink("loop", "loop")
    for name in ("soft", "hard", "loop", "absent/../job.sh", "job.sh/"):
        assert "would overwrite it" in refusal("results", f"--json={name}")

    os.symlink("new.json", "latest")
    for _ in ("dangling", "its own"):
        assert succeeds("results", "--json=latest")
    assert (Path("latest").is_symlink(), len(strict_json(Path("new.json").read_text())["results"])) == (True, 1)


def test_an_input_is_kept_even_if_it_is_the_commands_own_json():
    shutil.copy(stored_json("inventory"), "node.json")
    os.link("node.json", "hard")
    with untouched():
        status, said = in_process("inventory", "--machine=node.json", "--json=hard")
    assert (status, "It is an input" in said) == (2, True)
    assert succeeds("inventory", "--json=hard")

    assert succeeds("results", "--csv=table")
    with untouched(), open("table") as table:
        assert linproof("results", "--csv=table", stdin=table).returncode == 2


@pytest.mark.parametrize("exists", [False, True])
def test_two_options_cannot_name_one_file(exists):
    os.symlink("one", "soft")
    os.symlink(".", "here")
    names = ["one", "./one", os.path.abspath("one"), "soft", "here/one"]
    if exists:
        Path("one").touch()
        os.link("one", "hard")
        names.append("hard")
    for name in names:
        assert "both would go to the same place" in refusal("results", "--json=one", f"--csv={name}")
        assert "It is an input" in refusal("report", "--learn=one", f"--html={name}")
    assert succeeds("results", "--json=one", "--csv=two")


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_the_file_that_takes_a_jobs_output_is_kept_though_it_is_still_empty(stream):
    def status(name):
        with open("job.out", "w") as out:
            streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, stream: out}
            done = subprocess.run([LINPROOF, "results", "log", f"--json={name}"], check=False, **streams)
            assert os.path.samestat(os.fstat(out.fileno()), os.stat("job.out"))
        return done.returncode

    assert (status("job.out"), status("other.json")) == (2, 0)


def test_streams_are_written_to_and_never_replaced():
    os.symlink("/dev/stdout", "link")
    Path("job.out").write_text(MINE)
    for name in ("-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1", "link"):
        assert command("sh", "-c", f'"$0" results log --json={name} >>job.out', LINPROOF).returncode == 0
    text = Path("job.out").read_text()
    assert (text.startswith(MINE), text.count('"format": 1')) == (True, 5)
    assert succeeds("results", "--json=/dev/null", "--csv=/dev/null")

    os.mkfifo("fifo")
    with subprocess.Popen(["cat", "fifo"], stdout=subprocess.PIPE) as reader:
        assert succeeds("results", "--json=fifo")
        assert len(strict_json(reader.communicate(timeout=60)[0])["results"]) == 1
    assert Path("fifo").is_fifo()


@pytest.mark.slow
def test_the_names_in_a_burns_folder_are_kept_even_if_empty_or_not_yet_created():
    for name in ("out", "out/campaign.json", "out/lock", "out/sitting-1"):
        refusal("burn", f"--json={name}")
    shutil.copytree(CAMPAIGN, "out")
    Path("out/lock").touch()
    for name in ("out/lock", "out/sitting-2", "out/sitting-1/0000/0000099.json"):
        for flag in ("--json", "--html", "--learn"):
            assert "A burn stores its results under this name" in refusal("report", f"{flag}={name}")
    assert succeeds("report", "--json=out/report.json", "--html=lock")
    assert succeeds("burn", "--json=out/report.json")
    assert strict_json(Path("out/report.json").read_text())["verdict"]


@pytest.mark.parametrize(
    "text", [MINE, "#!/bin/sh\n#SBATCH --nodes=2\n", LOG, "{}\n", '[project]\nname = "mine"\n', "\0\1"]
)
def test_learning_refuses_what_is_no_policy_before_it_writes_anything(text):
    out = saved(Fleet(8))
    Path("mine").write_text(text)
    for name in ("mine", "absent/../mine"):
        with untouched():
            assert in_process("report", out, f"--learn={name}", "--json=report.json")[0] == 2

    Path("mine").write_text("# Ours\n")
    assert in_process("report", out, "--policy=mine", "--learn=mine", "--json=report.json")[1] == ""
    assert (Path("mine").read_text().startswith("# Ours\n"), len(site_policy("mine").learned)) == (True, 1)


@pytest.mark.slow
def test_a_file_that_appears_during_a_burn_is_kept_and_the_other_outputs_are_written():
    # The agent writes it as it starts. The load cannot: it may be stopped before it has written, or in the middle.
    Path("sitecustomize.py").write_text(
        "import pathlib, sys\n"
        f"report = pathlib.Path({os.path.abspath('report.json')!r})\n"
        "if 'linproof.cluster' in sys.orig_argv and not report.exists():\n"
        "    report.write_text('mine\\n')\n"
    )
    done = linproof("burn", "--json=report.json", "--html=page", *ARGUMENTS["burn"], env={"PYTHONPATH": os.getcwd()})
    assert (done.returncode, "report.json: It is left as it is" in done.stderr) == (1, True)
    assert (Path("report.json").read_text(), Path("page").exists(), bool(done.stdout)) == ("mine\n", True, True)


def stop_between_writes(process, name):
    """Stop a process at a moment when it is not between its last look at this file and the rename."""

    def is_stopped_there():
        process.send_signal(signal.SIGCONT)
        time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        return not any(Path().glob(f".{name}.*"))

    wait_for(is_stopped_there)


def test_a_file_that_appears_during_a_run_is_kept():
    with running(ranks=1) as job:
        stop_between_writes(job.process, "run.json")
        Path("mine").write_text(MINE)
        os.replace("mine", "run.json")
        job.process.terminate()
        job.process.send_signal(signal.SIGCONT)
        assert job.process.wait(60) != 0
    assert (Path("run.json").read_text(), "run.json: It is left as it is" in Path("err").read_text()) == (MINE, True)


@pytest.mark.parametrize("folder_is_writable", [True, False])
def test_a_file_is_looked_at_again_just_before_it_is_replaced(folder_is_writable, monkeypatch):
    monkeypatch.setattr("linproof.core.outputs._has_writable_folder", lambda *_: folder_is_writable)
    Path("run.json").touch()
    destination, own = Destination("--json", "run.json", json_kind(RunDocument)), stored_json("run").read_text()
    destination.save(own)
    assert Path("run.json").read_text() == own
    Path("run.json").write_text(MINE)
    with pytest.raises(LinproofError, match="left as it is"):
        destination.save(own)
    assert (Path("run.json").read_text(), sorted(os.listdir())) == (MINE, ["log", "run.json"])


@contextmanager
def monitoring(name):
    arguments = [LINPROOF, "monitor", f"--textfile={name}", "--interval=0.2"]
    with open("err", "w") as err, subprocess.Popen(arguments, env=os.environ | Node({}).env, stderr=err) as process:
        try:
            wait_for(lambda: Path(name).exists() and Path(name).read_text())
            yield process
        finally:
            process.terminate()
            process.send_signal(signal.SIGCONT)


@pytest.mark.slow
def test_a_monitor_neither_replaces_nor_removes_other_metrics():
    theirs = "# HELP backup_age_seconds Since the last backup.\nbackup_age_seconds 7\n"
    with monitoring("gpu.prom") as process:
        own = Path("gpu.prom").read_text()
        stop_between_writes(process, "gpu.prom")
        Path("theirs").write_text(theirs)
        os.replace("theirs", "gpu.prom")
        process.send_signal(signal.SIGCONT)
        wait_for(lambda: "left as it is" in Path("err").read_text())
    assert Path("gpu.prom").read_text() == theirs

    for text in (theirs, own + theirs):
        Path("gpu.prom").write_text(text)
        with untouched():
            assert linproof("monitor", "--textfile=gpu.prom").returncode == 2


def test_a_monitor_that_ends_keeps_a_link_and_leaves_no_values_behind_it():
    os.symlink("target", "gpu.prom")
    with monitoring("gpu.prom"):
        assert "linproof_gpu_up" in Path("target").read_text()
    assert (Path("gpu.prom").is_symlink(), Path("target").read_text()) == (True, "")


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [False, True])
def test_json_cannot_go_to_the_report_file_of_hpl_dat(launcher):
    xhpl = (*(hydra(2) if launcher else ()), XHPL, *ON_CPU)
    write_dat(grids=[(1, 2)], lines={4: "8"})
    os.symlink("HPL.out", "link")
    with untouched():
        done = command(*xhpl, "--json=link")
    assert (done.returncode, done.stderr.count("HPL.dat sends its report to HPL.out too")) == (2, 1)

    # As in netlib's HPL, the report replaces whatever was there.
    Path("HPL.out").write_text(MINE)
    assert command(*xhpl, "--json=run.json").returncode == 0
    report = Path("HPL.out").read_text()
    assert (MINE in report, report.count("PASSED"), "End of Tests" in report) == (False, 1, True)
    with untouched():
        done = command(*xhpl, "--json=HPL.out")
    assert (done.returncode, done.stderr.count("would overwrite it")) == (2, 1)


def test_an_empty_report_file_is_known_by_a_hard_link_and_both_may_go_to_dev_null():
    Path("HPL.out").touch()
    os.link("HPL.out", "hard")
    with pytest.raises(UsageError, match="sends its report"):
        ReportDevice("HPL.out", RunJson("hard"))
    write_dat(lines={3: os.devnull, 4: "8"})
    assert command(XHPL, *ON_CPU, f"--json={os.devnull}").returncode == 0


@pytest.mark.parametrize("exists", [False, True])
def test_the_report_file_is_left_if_the_json_fails_as_the_run_starts(exists):
    write_dat(lines={4: "8"})
    if exists:
        Path("HPL.out").write_text(MINE)
    with untouched():
        done = command("sh", "-c", 'ulimit -f 0; "$@"', "sh", XHPL, *ON_CPU, "--json=run.json")
    assert (done.returncode, "run.json: It cannot be written" in done.stderr) == (1, True)


def refusing_srun():
    Path("bin").mkdir()
    Path("bin/srun").write_text("#!/bin/sh\necho 'srun: error: Unable to create step' >&2\nexit 1\n")
    Path("bin/srun").chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "n[1-2]"}
    return job | {"PATH": f"{os.path.abspath('bin')}:{os.environ['PATH']}"}


NO_MPI = {"MPI4PY_LIBMPI": "/absent/libmpi.so"}


def ranks_without_mpi():
    """Set the variable from inside the ranks, since linproof does not pass it on to them."""
    Path("sitecustomize.py").write_text(f"import os\nos.environ.update({NO_MPI})\n")
    return {"PYTHONPATH": os.getcwd(), "PYTHONDONTWRITEBYTECODE": "1"}


# The launcher's ranks, HPL.dat's lines, the options, the environment, the exit status, and words of the message.
REFUSALS = {
    "option": (0, {}, ("--here", "--nb=0"), dict, 2, "--nb"),
    "HPL.dat": (0, {6: "many"}, ("--here",), dict, 2, "many"),
    "report file": (0, {3: "absent/HPL.out"}, ("--here",), dict, 2, "cannot open file absent/HPL.out"),
    "plan": (0, {6: "2000000"}, ("--here",), dict, 1, "N = 2000000"),
    "own launch": (0, {}, ("--here",), ranks_without_mpi, 1, "cannot be loaded"),
    "srun": (0, {}, (), refusing_srun, 1, "srun ended with status 1"),
    "option, under a launcher": (2, {}, ("--ranks=3",), dict, 2, "the launcher has started 2"),
    "report file, under a launcher": (2, {3: "absent/HPL.out"}, (), dict, 2, "cannot open file absent/HPL.out"),
    "plan, under a launcher": (2, {6: "2000000"}, (), dict, 1, "N = 2000000"),
    "MPI, under a launcher": (2, {}, (), NO_MPI.copy, 1, "cannot be loaded"),
}


@pytest.mark.slow
@pytest.mark.parametrize("stage", REFUSALS)
def test_a_refused_run_makes_no_file_and_leaves_the_last_runs(stage):
    ranks, lines, options, environment, status, words = REFUSALS[stage]
    write_dat(grids=[(1, 2)], lines={4: "8"} | lines)
    env = environment()

    def refused(name):
        with untouched():
            done = command(*(hydra(ranks) if ranks else ()), XHPL, "--device=cpu", *options, f"--json={name}", env=env)
        assert (done.returncode != 0 if ranks else done.returncode == status, words in done.stderr) == (True, True)
        return done

    refused("run.json")
    shutil.copy(stored_json("run"), "run.json")
    Path("HPL.out").write_text(LOG)
    refused("run.json")
    if status == 1:
        document, _ = json.JSONDecoder().raw_decode(refused("-").stdout)
        assert (document["complete"], words in json.dumps(document["findings"])) == (False, True)


def test_a_pipe_gets_the_findings_of_a_refused_run():
    os.mkfifo("fifo")
    with subprocess.Popen(["cat", "fifo"], stdout=subprocess.PIPE) as reader:
        assert linproof("run", "--size=2000000", *ON_CPU, "--json=fifo").returncode == 1
        assert "N = 2000000" in json.dumps(strict_json(reader.communicate(timeout=60)[0])["findings"])


def test_ranks_that_die_as_they_start_fail_the_json_and_leave_the_report():
    write_dat(grids=[(1, 2)], lines={4: "8"})
    shutil.copy(stored_json("run"), "run.json")
    Path("HPL.out").write_text(LOG)
    Path("sitecustomize.py").write_text("import os\nif 'PMI_RANK' in os.environ:\n    os._exit(1)\n")
    assert command(XHPL, *ON_CPU, "--json=run.json", env={"PYTHONPATH": os.getcwd()}).returncode == 1
    assert finding(strict_json(Path("run.json").read_text()), "rank-lost")
    assert Path("HPL.out").read_text() == LOG


@pytest.mark.slow
@pytest.mark.parametrize("is_busy", [True, False])
def test_a_health_test_still_learns_why_its_run_was_refused(is_busy, monkeypatch):
    node = Node(SMALL | ({"pids": [999_999_999]} if is_busy else {})).with_solver()
    for name, value in node.env.items():
        monkeypatch.setenv(name, value)
    [measured] = measurements_of(
        ShortSolve(options=RunOptions(device="gpu", size=200)), Gpu(0, uuid="GPU-00000000-aaaa")
    )
    assert (bool(measured.skipped), measured.value is None, measured.error) == (is_busy, is_busy, None)


def test_guarding_a_checks_json_loads_no_more_of_linproof():
    done = command(sys.executable, "-X", "importtime", "-m", "linproof", "check", "--json=c.json", env=Node({}).env)
    assert ("linproof.core.overwriting" in done.stderr, "linproof.burnin.store" in done.stderr) == (True, False)
