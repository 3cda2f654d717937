"""The outcome of one solve."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from linproof.core.finding import Finding
from linproof.hardware.node_meter import NodePower
from linproof.hpl.trace.record import TraceSummary

# netlib's machine precision is half of NumPy's.
EPSILON = 2.0**-53
# Healthy FP64 stays well below this, so failing a lower threshold does not mean that the hardware is faulty.
USUAL_THRESHOLD = 16.0


class Norms(msgspec.Struct, frozen=True):
    a_inf: float
    a_1: float
    x_inf: float
    x_1: float
    b_inf: float
    r_inf: float


class GpuUsage(msgspec.Struct, frozen=True):
    """One GPU of a solve. What the driver did not give is None."""

    host: str
    name: str | None
    uuid: str | None
    serial: str | None
    peak_gflops: float | None
    energy_joules: float | None
    # The node's number of the GPU, and its settings when the solve began.
    index: int | None = None
    pci_address: str | None = None
    driver_version: str | None = None
    vbios: str | None = None
    power_limit_watts: float | None = None
    max_clock_mhz: int | None = None
    max_memory_clock_mhz: int | None = None
    # The means over the timed solve, its highest temperature, and every `ClockEvent` that was seen.
    watts: float | None = None
    clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    temperature: float | None = None
    clock_events: int = 0


class Result(msgspec.Struct, frozen=True):
    n: int
    # These are None only in a report that does not give them: Intel's Linpack for one node has no block size or grid,
    # and NVIDIA's HPL-MxP no time. `Any` spares other callers a test for that.
    nb: int | Any
    p: int | Any
    q: int | Any
    seconds: float | Any
    gflops: float
    # Both are None where the check was switched off.
    residual: float | None
    passed: bool | None
    variant: str | None = None
    # Seconds since 1970.
    started: float | None = None
    device: str | None = None
    math: str | None = None
    # The slowest route of any row or column of the grid: "peer", "nccl" or "mpi".
    transport: str | None = None
    # The routes that NCCL really took: "P2P", "SHM", "NET/IB/GDRDMA", "NET/Socket".
    nccl_routes: tuple[str, ...] = ()
    mpi_library: str | None = None
    norms: Norms | None = None
    # SHA-256 of x. Under equal `numerics`, unequal digests mean that the hardware computed wrongly.
    digest: str | None = None
    numerics: str | None = None
    gpus: tuple[GpuUsage, ...] = ()
    # These are totals over the GPUs, or None if any value is unknown.
    peak_gflops: float | None = None
    energy_joules: float | None = None
    gflops_per_watt: float | None = None
    # This is set only for an emulated run.
    moduli: int | None = None
    # In a hybrid run: the columns that began in host memory, and the CPUs' share of the update while any were left.
    host_columns: int | None = None
    cpu_share: float | None = None
    # The GPUs' total rate in a short dgemm. It is timed only where no data sheet gives their peak.
    timed_gflops: float | None = None
    # HPL-MxP or HPL-AI, where the report says so. HPL-AI's rate to report is the one with refinement.
    mixed_precision: bool = False
    gflops_with_refinement: float | None = None
    # The route of each process row and of each process column, if it has more than one rank.
    row_routes: tuple[str, ...] = ()
    column_routes: tuple[str, ...] = ()
    # How each column found its pivots: through "peer" memory, through the "host" relay, or "gathered" on one rank.
    pivot_routes: tuple[str, ...] = ()
    # The mean power of all the GPU boards together, or None if that of any is unknown.
    watts: float | None = None
    # In HPL-MxP: the matrix, the steps of refinement, and the rate of the LU alone. `gflops` includes the refinement.
    matrix: str | None = None
    iterations: int | None = None
    lu_gflops: float | None = None
    # The power of each node that has a meter of its own.
    node_power: tuple[NodePower, ...] = ()


class Results(list[Result]):
    """The results of a run, with its findings and the verdict on its best rate."""

    def __init__(
        self,
        results: Iterable[Result] = (),
        findings: tuple[Finding, ...] = (),
        rate_verdict: Finding | None = None,
        traces: tuple[TraceSummary, ...] = (),
    ) -> None:
        super().__init__(results)
        self.findings, self.rate_verdict, self.traces = findings, rate_verdict, traces


def best_result(results: Sequence[Result]) -> Result | None:
    return max((each for each in results if each.passed is not False), key=lambda each: each.gflops, default=None)


def shape(result: Result) -> str:
    if result.nb is None:
        return f"N = {result.n:,}"
    return f"N = {result.n:,}, NB = {result.nb}, grid {result.p}x{result.q}"
