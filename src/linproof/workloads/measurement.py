"""What one run of a workload gave, and how work that is under way is reported."""

from collections.abc import Callable
from typing import TypeAlias

import msgspec

from linproof.backends.comm.collective import Sweep
from linproof.core.finding import Finding


class Conditions(msgspec.Struct, frozen=True):
    """The state of a GPU during a run."""

    # The highest temperature, in degrees Celsius.
    temperature: float | None = None
    # The mean power and clock.
    watts: float | None = None
    clock_mhz: float | None = None
    # Every `ClockEvent` that was seen.
    clock_events: int = 0
    # Whether another process used the GPU too.
    shared: bool = False


class Measurement(msgspec.Struct, frozen=True):
    """What one run of a workload gave, and on what. Campaigns store it, so a new field needs a default."""

    # The workload's name.
    test: str
    # The UUIDs of one GPU, of the source and target of a copy, or of all GPUs in a collective. Whole nodes have none.
    gpus: tuple[str, ...] = ()
    # Distinguishes runs on the same hardware, such as "to the GPU", or a link's port.
    detail: str = ""
    value: float | None = None
    unit: str = ""
    # At most one of these four is set: what came out wrong, why the run failed, why it was not made, or that it hung.
    wrong: str | None = None
    error: str | None = None
    skipped: str | None = None
    stuck: bool = False
    # The order of a solve.
    n: int | None = None
    # Whether it was skipped because the hardware has nothing to test, such as a second GPU.
    absent: bool = False

    hosts: tuple[str, ...] = ()
    # In words, such as "8 x NVIDIA H100 80GB HBM3". Only runs on the same hardware are compared.
    hardware: str = ""
    # The value that the hardware is built for, such as the speed of a port.
    nominal: float | None = None
    # The Unix time of its start, and its duration.
    started: float | None = None
    seconds: float | None = None
    # How much host memory was tested.
    memory_bytes: int | None = None
    # As in a Linpack `Result`.
    residual: float | None = None
    digest: str | None = None
    numerics: str | None = None
    conditions: Conditions | None = None
    # Which of its workload's kinds of run it is, such as "bf16" or "both-ways". Only runs of one kind are compared.
    variant: str = ""
    # What its random data came from.
    seed: int | None = None
    # For a collective: its ranks, the size at which `value` was measured, and all sizes.
    ranks: int | None = None
    bytes: int | None = None
    sweep: Sweep | None = None
    # For HPL-MxP: the steps of refinement, and the rate of the LU alone. `value` is that of the whole solve.
    iterations: int | None = None
    lu_gflops: float | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self.wrong or self.error or self.stuck)


class Progress(msgspec.Struct, frozen=True):
    """The argument of the `progress` callback."""

    # The whole task, such as "A burn of 8 h on 64 nodes", and the part of it that is running.
    title: str
    stage: str
    # A line of further facts, for display.
    detail: str = ""
    # The fraction that is done, and the seconds that all of it should take, where they are known.
    done: float | None = None
    total_seconds: float | None = None
    # The findings and measurements that are new since the last call.
    findings: tuple[Finding, ...] = ()
    measurements: tuple[Measurement, ...] = ()


OnMeasurement: TypeAlias = Callable[[Measurement], None]
OnProgress: TypeAlias = Callable[[Progress], None]
