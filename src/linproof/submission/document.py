"""The JSON of `linproof submit`."""

import msgspec

from linproof.core.files import Document
from linproof.core.finding import Finding
from linproof.hardware.power_average import PowerAverage
from linproof.policy.requirement import FinalVerdict, Requirement


class NodeType(msgspec.Struct, frozen=True):
    """Nodes with the same server, processors and accelerators. What the run did not record is None."""

    hosts: tuple[str, ...]
    server: str | None
    processor: str | None
    # These are of one node. The accelerators are those that the solve used.
    cores: int | None
    memory_gib: float | None
    accelerator: str | None
    accelerators: int
    adapters: str | None


class SystemDescription(msgspec.Struct, frozen=True):
    """The nodes that took part in the solve. A total is None unless it is known for all."""

    nodes: int
    cores: int | None
    accelerators: int
    memory_gib: float | None
    node_types: tuple[NodeType, ...]
    kernel: str | None
    gpu_driver: str | None
    mpi_library: str | None
    math_library: str | None


class MeterAverage(msgspec.Struct, frozen=True):
    """One meter over the timed solve: a column of a log, or a node's own."""

    # The log's file or the node's name, and the column or the kind of meter.
    source: str
    name: str
    # It is None if the meter gave no usable readings, and `error` then says why.
    average: PowerAverage | None
    error: str | None = None
    # What the firmware or the log shows of the meter's error, and of the time between its samples.
    accuracy_percent: float | None = None
    sample_seconds: float | None = None
    # One step of a log's energy counter, as a share of the energy that it counted.
    rounding_percent: float = 0.0
    # The `--clock-offset` at which the solve would meet clearly more power, if there is one.
    likely_clock_offset: float | None = None


class SystemPower(msgspec.Struct, frozen=True):
    """How the system's power was found, and whether that meets Level 1. What is not known is None."""

    verdict: FinalVerdict
    requirements: tuple[Requirement, ...]
    meters: tuple[MeterAverage, ...]
    measured_watts: float | None
    measured_nodes: int | None
    # The measured power, extrapolated to all nodes. The next two are added to it.
    nodes_watts: float | None
    conversion_loss_watts: float | None
    interconnect_watts: float | None
    # The sum of those that are known. It is a figure to submit only if the verdict is "passed".
    total_watts: float | None
    # This is only for comparison.
    gpu_boards_watts: float | None


class SubmitDocument(Document, frozen=True, kw_only=True):
    COMMANDS = "`linproof submit`"

    findings: tuple[Finding, ...]
    # Whether the run gives a TOP500 figure. If not, the remaining fields are empty.
    qualifies: bool
    rmax_gflops: float | None = None
    rpeak_gflops: float | None = None
    nmax: int | None = None
    # The timed solve, which the power methodology calls the core phase, and its scaled residual.
    started: float | None = None
    seconds: float | None = None
    residual: float | None = None
    system: SystemDescription | None = None
    # The fields of the form that the site must fill in.
    to_fill_in: tuple[str, ...] = ()
    # The Green500's figures. They are None unless the power meets Level 1.
    watts: float | None = None
    gflops_per_watt: float | None = None
    power: SystemPower | None = None
