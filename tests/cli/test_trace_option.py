"""`--trace` on real ranks: the file, the summary, and the safety of other files."""

import json
import os
import re
import resource
import signal
import subprocess
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest
from long_job import running
from machines import planned, server
from manual import schema_errors
from nodes import SMALL, Node
from support import (
    LINPROOF,
    LOOPBACK,
    ON_CPU,
    XHPL,
    command,
    document,
    finding,
    hydra,
    in_process,
    linproof,
    wait_for,
    write_dat,
)

import linproof as library
from linproof.hpl.events import Ended, Planned, RunLog, Solved, Started, Traced, TrackPart
from linproof.hpl.options import RunOptions
from linproof.hpl.result import Result
from linproof.hpl.trace.record import Breakdown, Holdup, Sample, TraceSummary, Track, TrackSpan
from linproof.hpl.trace.writer import TraceWriter

TRACE = ("--trace", "trace.json")
KINDS = {"test", "panel", "broadcast", "swap", "solve", "update", "substitution", "waiting"}


def read_trace(name="trace.json"):
    """Check a trace against the format. Return the names of its processes, and its spans."""
    events = json.loads(Path(name).read_text())["traceEvents"]
    processes = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    threads = [(each["pid"], each["tid"]) for each in events if each["name"] == "thread_name"]
    assert len({tid for _, tid in threads} - set(processes)) == len(threads)
    spans, open_until = [each for each in events if each["ph"] != "M"], defaultdict(list)
    for span in sorted(spans, key=lambda span: (span["ts"], -span["dur"])):
        assert (span["ph"], span["pid"] in processes, (span["pid"], span["tid"]) in threads) == ("X", True, True)
        ends = open_until[span["tid"]] = [end for end in open_until[span["tid"]] if end > span["ts"]]
        assert span["dur"] >= 0 and all(span["ts"] + span["dur"] <= end for end in ends)
        ends.append(span["ts"] + span["dur"])
    return list(processes.values()), spans


def traced_tests(name="trace.json"):
    return [span for span in read_trace(name)[1] if (span["cat"], span["pid"]) == ("test", 1)]


def at_start_of_ranks(code):
    """Return an environment in which each rank runs this code first."""
    Path("site").mkdir()
    body = "".join(f"    {line}\n" for line in code.strip().splitlines())
    Path("site/sitecustomize.py").write_text(f"import os, sys, time\nif 'linproof.hpl' in sys.orig_argv:\n{body}")
    return {"PYTHONPATH": os.path.abspath("site"), "OPENBLAS_NUM_THREADS": "1"}


@pytest.mark.slow
def test_the_tests_of_several_grids_follow_one_another_and_agree_with_the_json():
    dat = write_dat([0, 300], [32], [(2, 2), (1, 3), (1, 1)])
    run = document("run", dat, *ON_CPU, *TRACE)
    assert schema_errors("run", run, has_every_key=True) == []
    assert [each["digest"] for each in run["results"]] == [
        each["digest"] for each in document("run", dat, *ON_CPU)["results"]
    ]
    (names, spans), tests, host = read_trace(), traced_tests(), run["ranks"][0]["host"]
    assert names[2:] == [
        f"rank 2 on {host}, CPU: row 1, column 0 of 2x2; row 0, column 2 of 1x3",
        f"rank 3 on {host}, CPU: row 1, column 1 of 2x2",
    ]
    assert all(first["ts"] + first["dur"] < second["ts"] for first, second in pairwise(tests))
    for number, (test, result, trace) in enumerate(zip(tests, run["results"], run["traces"], strict=True)):
        own = [each for each in spans if test["ts"] <= each["ts"] <= test["ts"] + test["dur"] and each["cat"] != "test"]
        assert (trace["result"], trace["sample"]["spans"], len(trace["ranks"])) == (
            number,
            len(own),
            result["p"] * result["q"],
        )
        assert sum(trace["seconds"].values()) == pytest.approx(result["seconds"])
        # Each update is of the rows below a panel, and of the columns to its right with that of b.
        widths = [
            (min(32, result["n"] - first), max(result["n"] - first - 32, 0)) for first in range(0, result["n"], 32)
        ]
        flops = sum(2 * width * rest * (rest + 1) for width, rest in widths)
        assert (
            sum(each["args"].get("flops", 0) for each in own)
            == flops
            == sum(each["update_flops"] for each in trace["ranks"])
        )
    assert all({each["cat"] for each in spans if each["pid"] == pid} == KINDS for pid in (1, 2, 3, 4))


@pytest.mark.timing
def test_a_rank_that_is_really_slow_is_named_and_the_others_wait_for_it():
    env = at_start_of_ranks("""
from linproof.backends.cpu.device import CpuKernels
gemm, slowness = CpuKernels.gemm, 4 if os.environ["PMI_RANK"] == "2" else 1
def slowed(self, c, a, b, *more, **options):
    gemm(self, c, a, b, *more, **options)
    time.sleep(slowness * c.size * a.shape[1] * 5e-9)
CpuKernels.gemm = slowed
""")
    done = linproof("run", "--size=800", "--nb=32", "--grid=2x2", *ON_CPU, *TRACE, "--json=run.json", env=env)
    [trace] = json.loads(Path("run.json").read_text())["traces"]
    assert (trace["holdup"]["cause"], trace["holdup"]["ranks"]) == ("slower", [2])
    assert f"Rank 2 on {trace['ranks'][2]['host']} held up the others: it was slower at the same work" in done.stdout
    waits = [
        sum(each["dur"] for each in read_trace()[1] if (each["cat"], each["pid"]) == ("waiting", pid))
        for pid in (1, 2, 3, 4)
    ]
    assert min(waits) == waits[2]


@pytest.mark.slow
def test_without_the_option_nothing_is_recorded_and_a_slow_grid_points_to_it():
    env = at_start_of_ranks("""
from linproof.backends.cpu.device import CpuDevice
CpuDevice.timestamp = sys.modules["linproof.hpl.trace.collector"] = None
CpuDevice.limit_run_ahead = lambda self: time.sleep(0.12)
""")
    done = linproof("run", "--size=320", "--nb=32", "--grid=1x2", *ON_CPU, "--json=run.json", env=env)
    assert (done.returncode, json.loads(Path("run.json").read_text())["traces"]) == (0, [])
    assert re.search(r"of the model's rate\. .* add --trace", done.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["hydra", "open_mpi"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_xhpl_under_a_launcher(launcher, ranks, request):
    write_dat([200], [32], [(1, min(ranks, 2))])
    start = hydra(ranks) if launcher == "hydra" else [*request.getfixturevalue(launcher), "-n", ranks]
    done = command(*start, XHPL, "--device=cpu", *TRACE, env=LOOPBACK)
    assert (done.returncode, "Where the time" in done.stdout, done.stderr.count("Where the time")) == (0, False, 1)
    assert len({span["pid"] for span in read_trace()[1]}) == min(ranks, 2)


@pytest.mark.slow
def test_under_a_launcher_a_foreign_file_stops_all_ranks():
    Path("trace.json").write_text('{"traceEvents":[\n]}\n')
    done = command(*hydra(2), LINPROOF, "run", "--size=50", "--device=cpu", *TRACE)
    assert (done.returncode, done.stderr.count("--trace would overwrite it"), done.stdout) == (2, 1, "")
    assert Path("trace.json").read_text() == '{"traceEvents":[\n]}\n'


def test_ranks_on_other_hosts_send_a_long_trace_to_this_one(ssh):
    run = document(
        "run", "--size=600", "--nb=2", "--grid=1x2", "--device=cpu", "--hosts=node-a,node-b", *TRACE, env=ssh
    )
    assert 5000 < run["traces"][0]["sample"]["spans"] == len(read_trace()[1]) - 2


@pytest.mark.slow
def test_the_gpus_are_named():
    Node(SMALL, SMALL).with_solver().document("run", "--size=200", "--nb=32", "--grid=2x1", "--here", *TRACE)
    assert [name.partition(", ")[2] for name in read_trace()[0]] == [
        f"GPU {gpu}: row {gpu}, column 0 of 2x1" for gpu in (0, 1)
    ]


@pytest.mark.slow
def test_the_python_function_writes_a_trace_and_then_releases_it():
    for size in (100, 60):
        seen = []
        library.run(size=size, device="cpu", here=True, trace=Path("trace.json"), progress=seen.append)
        assert [test["name"].partition(",")[0] for test in traced_tests()] == [f"N = {size}"]
        assert [each.stage for each in seen[-3:]] == ["solved", "traced", "ended"]
    with pytest.raises(library.UsageError, match="trace: It cannot go to stdout"):
        library.run(size=10, device="cpu", here=True, trace="-")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--trace=-"], "cannot go to stdout"),
        (["--trace=/dev/stdout"], "this command's stdout"),
        (["--trace=HPL.dat"], "is an input"),
        (["--trace=./HPL.out"], "the report that HPL.dat names"),
        (["--trace=link", "--json=run.json"], "the JSON of --json"),
        (["--trace=absent/trace.json"], "cannot be written"),
        (["--trace=."], "cannot be written"),
        (["--trace="], "cannot be written"),
    ],
)
def test_a_file_that_cannot_take_the_trace_is_refused_before_the_run(options, words, capfd):
    text = Path(write_dat(lines={4: "8"})).read_text()
    Path("link").symlink_to("run.json")
    status, said = in_process("run", "HPL.dat", *ON_CPU, *options)
    assert (status, words in said + capfd.readouterr().err) == (2, True)
    assert (sorted(os.listdir()), Path("HPL.dat").read_text()) == (["HPL.dat", "link"], text)


@pytest.mark.slow
def test_a_refused_run_and_a_plan_leave_an_earlier_trace_alone():
    assert linproof("run", "--size=50", *ON_CPU, *TRACE).returncode == 0
    before = Path("trace.json").read_bytes()
    assert linproof("run", "--size=2000000000", *ON_CPU, *TRACE).returncode == 1
    assert "--trace trace.json" in linproof("plan", "--size=50", *ON_CPU, *TRACE, "--emit=sbatch").stdout
    assert "would overwrite it" in linproof("run", "--size=50", *ON_CPU, "--json=trace.json").stderr
    assert Path("trace.json").read_bytes() == before


@pytest.mark.slow
def test_a_pipe_gets_a_whole_trace():
    os.mkfifo("pipe")
    with open("copy.json", "w") as copy, subprocess.Popen(["cat", "pipe"], stdout=copy):
        assert linproof("run", write_dat([50, 60]), *ON_CPU, "--trace=pipe").returncode == 0
    assert len(traced_tests("copy.json")) == 2


@pytest.mark.slow
def test_a_full_disk_loses_no_result_and_no_summary():
    done = linproof("run", write_dat([50, 60]), *ON_CPU, "--trace=/dev/full", "--json=run.json")
    run = json.loads(Path("run.json").read_text())
    assert (done.returncode, run["complete"], len(run["traces"]), done.stdout.count("PASSED")) == (1, True, 2, 2)
    assert finding(run, "write-failed")["subject"] == "/dev/full"
    assert ("Where the time went" in done.stdout, "The trace is in" in done.stdout) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(("is_launched", "victim"), [(False, 1), (True, 0)])
def test_the_traces_of_finished_tests_survive_a_killed_rank_and_a_second_run(is_launched, victim):
    with running(hydra(2) if is_launched else (), TRACE, here=not is_launched) as job:
        wait_for(lambda: '"kept"' in Path("trace.json").read_text())
        assert "Another run is writing it" in linproof("run", "--size=50", *ON_CPU, *TRACE).stderr
        os.kill(job.rank(victim), signal.SIGKILL)
        assert job.ending()[0]
    assert traced_tests()[0]["name"].startswith("N = 50,")


class Writing:
    """A writer that has begun its file, and that a test feeds with events."""

    def __init__(self):
        self.log = RunLog()
        self.writer = TraceWriter(RunOptions(trace="trace.json"), self.log)
        self.writer(Planned(planned(server(1), size=60_000)))
        self.writer(Started())

    def add_test(self, spans=1, lost=0, has_summary=True):
        self.writer(Solved(Result(10, 1, 1, 1, 1.0, 1.0, 0.1, True)))
        self.writer(TrackPart(0, Track("panel", [TrackSpan("panel", step, step, step + 1) for step in range(spans)])))
        if has_summary:
            sample = Sample(10, 3, spans + lost)
            self.writer(Traced(TraceSummary(0, Breakdown(*[0.0] * 7), Holdup("none"), sample, (None,))))

    def end(self):
        self.writer(Ended())
        return [each.id for each in self.log.findings if each.id in ("write-failed", "trace-incomplete")]


def test_a_write_that_fails_halfway_leaves_the_earlier_tests_readable():
    writing, limits = Writing(), resource.getrlimit(resource.RLIMIT_FSIZE)
    writing.add_test()
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        writing.add_test(1000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    writing.add_test()
    assert (writing.end(), len(writing.log.traces), len(traced_tests())) == (["write-failed"], 3, 1)


@pytest.mark.parametrize("is_moved", [False, True])
def test_a_file_that_takes_the_name_during_the_run_is_kept(is_moved):
    writing = Writing()
    if is_moved:
        os.rename("trace.json", "moved.json")
    Path("trace.json").write_text("mine")
    writing.add_test()
    assert (writing.end(), Path("trace.json").read_text()) == (["write-failed"], "mine")


def test_the_file_says_that_it_is_a_sample_and_the_run_that_spans_were_lost():
    writing = Writing()
    writing.add_test(lost=5)
    assert (writing.end(), traced_tests()[0]["name"].endswith("(a sample: 1 step in 3)")) == (
        ["trace-incomplete"],
        True,
    )


def test_a_test_whose_summary_was_lost_does_not_mix_with_the_next():
    writing = Writing()
    for has_summary in (False, True, False):
        writing.add_test(has_summary=has_summary)
    assert writing.end() == ["trace-incomplete"] * 2
    starts = [span["ts"] for span in read_trace()[1] if span["cat"] == "panel"]
    assert (len(starts), starts) == (3, sorted(set(starts)))


def test_only_an_empty_file_or_a_trace_of_any_release_is_replaced():
    Writing().end()
    own = Path("trace.json").read_text()

    def is_replaced(text):
        Path("trace.json").write_text(text)
        try:
            Writing().end()
        except library.UsageError:
            assert Path("trace.json").read_text() == text
            return False
        return Path("trace.json").read_text() == own

    assert all(map(is_replaced, ("", own, own.replace(library.__version__, "0.0.1"))))
    others = ("#!/bin/sh\n", own + "A note\n", "A note\n" + own, own[:-9], own.replace('"format":1', '"format":2'))
    assert not any(map(is_replaced, (*others, json.dumps(json.loads(own) | {"signed": "me"}))))
