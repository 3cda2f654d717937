"""Runs and power logs for `linproof submit`, with round numbers whose averages can be worked out by hand."""

from datetime import UTC, datetime
from pathlib import Path

import linproof
from linproof.hardware.recorded import RecordedNode
from linproof.hpl.events import RunDocument
from linproof.hpl.problem import Problem
from linproof.hpl.result import GpuUsage, Result
from linproof.launch.binding import Placement

# 10:00:00 UTC, which is 11:00:00 in Berlin. With 4 March, the order of day and month matters.
START = datetime(2026, 3, 4, 10, tzinfo=UTC).timestamp()
SETTINGS = {
    "server": "Acme R1",
    "cpu": "Xeon 8480",
    "cpu-count": "112 cores with 224 threads",
    "memory": "2,000.0 GiB",
    "nics": "8 x MT4129",
    "ports": "8 x 400 Gb/s",
    "kernel": "6.8.0",
}
STATED = {"interconnect": 0, "conversion_loss": 0, "meter_accuracy": 1, "meter_sampling": 1}


def result(nodes=1, n=180_000, seconds=100.0, **fields):
    """Return a result with one GPU of 500 W on each node. By default its rate is 38,880.486 GFLOP/s."""
    gpus = tuple(GpuUsage(f"n{at}", "H100", f"GPU-{at}", None, 66_900.0, None, watts=500.0) for at in range(nodes))
    usual = {
        "gflops": Problem(n, 1024).flops / seconds / 1e9,
        "residual": 0.002,
        "passed": True,
        "started": START,
        "math": "fp64",
        "gpus": gpus,
        "peak_gflops": 66_900.0 * nodes,
        "watts": 500.0 * nodes,
    }
    return Result(n, 1024, 1, nodes, seconds, **usual | fields)


def write_run(*results, nodes=None, complete=True, settings=lambda node: SETTINGS):
    nodes = range(nodes or max((each.q for each in results), default=1))
    document = RunDocument(
        complete=complete,
        results=results,
        ranks=tuple(Placement(at, f"n{at}", at) for at in nodes),
        findings=(),
        rate_verdict=None,
        configuration=tuple(RecordedNode(f"n{at}", settings(at)) for at in nodes),
    )
    Path("run.json").write_text(document.to_json())


def iso(second, start=START):
    return f"{datetime.fromtimestamp(start + second, UTC):%Y-%m-%dT%H:%M:%SZ}"


def load(second):
    """Return the watts of the 10 s up to this second of a solve of 100 s. Their mean is 1,140 W."""
    return 1200 if 0 < second <= 70 else 1000 if 70 < second <= 100 else 300


def write_log(seconds=range(-200, 310, 10), watts=load, time=iso, heading="Time,Power (W)", name="pdu.csv"):
    Path(name).write_text("".join(f"{line}\n" for line in (heading, *(f"{time(at)},{watts(at)}" for at in seconds))))
    return name


def submit(**options):
    return linproof.submit("run.json", **{"power": "pdu.csv"} | STATED | options)


def unmet(document):
    return {each.name: each.status for each in document.power.requirements if each.status != "met"}
