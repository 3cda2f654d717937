"""The precisions in which a GPU or a CPU multiplies matrices."""

from typing import Literal, TypeAlias, get_args

from linproof.hardware.machine import Gpu

Precision: TypeAlias = Literal["fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "int8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
# The compute capability of the first GPUs that have tensor cores for each.
_SINCE: dict[Precision, tuple[int, int]] = {
    "fp16": (7, 0),
    "int8": (7, 5),
    "tf32": (8, 0),
    "bf16": (8, 0),
    "fp8": (8, 9),
}


def precisions_of(gpu: Gpu | None) -> tuple[Precision, ...]:
    """Return the precisions that a GPU has, or else those of a CPU. A GPU of unknown age is tried in all."""
    capability = (gpu.compute_capability or max(_SINCE.values())) if gpu else (0, 0)
    return tuple(each for each in PRECISIONS if _SINCE.get(each, (0, 0)) <= capability)
