"""The lowest acceptable rates of Linpack, from the policy, reference results or data sheets."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple, TypeAlias

from linproof.hardware.machine import Gpu
from linproof.hardware.nvidia.data_sheets import data_sheet_gflops
from linproof.policy.site import Floor, Learned, Policy, highest_floor, over_default

# The shares of a rate below which a solve warns and fails. Another program's result says less than linproof's own.
_OWN_SHARES, _PUBLISHED_SHARES, _DATA_SHEET_SHARES = (0.9, 0.75), (0.8, 0.6), (0.5, 0.33)


Basis: TypeAlias = Literal["policy", "learned", "reference", "peers"]


class Expectation(NamedTuple):
    floor: Floor
    # Where the floor comes from, in words that can follow "from".
    source: str
    typical_gflops: float | None = None
    basis: Basis = "reference"


class _Reference(NamedTuple):
    model: str
    is_single_gpu: bool
    # GFLOP/s per GPU, by the order of one GPU's part of the matrix. It does not apply below the first order.
    curve: tuple[tuple[int, float], ...]
    source: str
    shares: tuple[float, float] = _PUBLISHED_SHARES


H100_SXM = r"\bH100 .*(HBM3|SXM)"
_H100_CURVE = (32_768, 47_000), (92_160, 52_900)
# linproof's own results are in docs/performance.md. The published ones are of runs that fill the memory.
_REFERENCES = (
    _Reference(H100_SXM, True, _H100_CURVE, "linproof's measurement on an H100 SXM at 700 W", _OWN_SHARES),
    _Reference(H100_SXM, False, ((80_000, 45_700),), "a published result of NVIDIA's HPL on 8 H100s"),
    _Reference(r"\bH200$", True, ((110_000, 49_150),), "a published result of NVIDIA's HPL on an H200"),
    _Reference(r"\bA100.*80GB", True, ((80_000, 17_000),), "a published result of NVIDIA's HPL on an A100 80 GB"),
)


def _interpolate(curve: Sequence[tuple[int, float]], order: float) -> float:
    for (small, slow), (large, fast) in pairwise(curve):
        if order < large:
            return slow + (fast - slow) * math.log(order / small) / math.log(large / small)
    return curve[-1][1]


def sourced_expectation(gpus: Sequence[str | None], n: int) -> Expectation | None:
    """Return what a reference result leads one to expect of the GPUs with these names, if there is one."""
    if len(set(gpus)) != 1:
        return None
    order = n / math.sqrt(len(gpus))
    for reference in _REFERENCES:
        matches = re.search(reference.model, gpus[0] or "", re.I) and reference.is_single_gpu == (len(gpus) == 1)
        if matches and order >= reference.curve[0][0]:
            gflops = len(gpus) * _interpolate(reference.curve, order)
            warn, fail = (share * gflops for share in reference.shares)
            # linproof's scaling over several GPUs is not measured, so their floor only warns.
            return Expectation(Floor(warn, fail if reference.is_single_gpu else None), reference.source, gflops)
    return None


def is_slowed_down(policy: Policy, gpu: Gpu) -> bool:
    """Return whether the policy lowers the GPU's clock or power limit, so that its model's rates do not apply."""
    wanted, default_watts = policy.for_gpu(gpu), gpu.readings and gpu.readings.default_power_limit_watts
    # A clock that is locked at its maximum slows nothing down.
    is_locked_low = (wanted.clock_mhz or math.inf) < (gpu.max_clock_mhz or math.inf)
    return is_locked_low or (wanted.power_limit_watts or math.inf) < (default_watts or math.inf)


def default_expectation(policy: Policy, gpus: Sequence[Gpu], n: int, *, is_full_size: bool) -> Expectation | None:
    """Return the floor from a reference result or else the data sheet, or None if the policy slows the GPUs down."""
    if not gpus or gpus[0].is_mig_device or is_slowed_down(policy, gpus[0]):
        return None
    if expected := sourced_expectation([gpu.name for gpu in gpus], n):
        return expected
    if len(gpus) == 1 and is_full_size and (peak := data_sheet_gflops(gpus[0])):
        return Expectation(Floor(*(share * peak for share in _DATA_SHEET_SHARES)), "the data sheet's peak")
    return None


def combined(own: Floor | None, learned: Expectation | None, default: Expectation | None) -> Expectation | None:
    """Combine the floors. The policy's own floor replaces the default, and a learned limit can only raise it."""
    base = over_default(own, default.floor if default else None)
    floor = highest_floor(base, learned.floor if learned else None)
    if floor is None or floor == Floor():
        return None
    if learned and floor != base:
        return learned._replace(floor=floor)
    return default if default and floor == default.floor else Expectation(floor, "the policy", basis="policy")


def with_default(own: Floor | None, learned: Learned | None, default: Expectation | None) -> Expectation | None:
    """Combine the floors of Linpack."""
    if learned is None:
        return combined(own, None, default)
    source = f"the limit learned at N = {learned.n:,}"
    return combined(own, Expectation(learned.linpack_gflops, source, learned.median_gflops, "learned"), default)


def site_expectation(
    policy: Policy, hardware: str, gpus: Sequence[str | None], n: int, *, is_full_size: bool
) -> Expectation | None:
    """Return the floor from the policy alone. Its `linpack_gflops` applies only to one GPU at full size."""
    learned = policy.learned_for(hardware, n)
    own = policy.for_gpu(Gpu(0, name=gpus[0])).linpack_gflops if len(gpus) == 1 and is_full_size else None
    return with_default(own, learned, None)
