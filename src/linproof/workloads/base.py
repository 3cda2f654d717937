"""One active test on particular GPUs."""

from typing import Any, NamedTuple

import msgspec

from linproof.hardware.machine import Gpu

OUT_OF_TIME = "The time for this check ran out first."


class Measurement(msgspec.Struct, frozen=True):
    """What one active test gave."""

    test: str
    # UUIDs: one GPU, the source and target of a copy, or all in a collective.
    gpus: tuple[str, ...]
    # Such as "to the GPU".
    detail: str = ""
    value: float | None = None
    unit: str = ""
    # What came out wrong; what kept the test from running; or that it never came back.
    wrong: str | None = None
    error: str | None = None
    skipped: str | None = None
    stuck: bool = False
    # The order of a solve.
    n: int | None = None
    # Whether it was skipped because the hardware has nothing to test, such as a second GPU.
    absent: bool = False


class Step(NamedTuple):
    test: str
    gpus: tuple[Gpu, ...]
    detail: str = ""

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(gpu.key for gpu in self.gpus)

    def gave(self, **outcome: Any) -> Measurement:
        return Measurement(self.test, self.keys, self.detail, **outcome)
