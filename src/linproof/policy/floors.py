"""The lowest acceptable rates of Linpack and of copies, from the policy, reference results or data sheets."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from linproof.hardware.machine import Gpu, Machine
from linproof.hardware.nvidia.data_sheets import (
    bypasses_pcie,
    data_sheet_gflops,
    data_sheet_memory_bandwidth,
    data_sheet_nvlinks,
    nvlink_bandwidth,
)
from linproof.hardware.readings import GIGATRANSFERS
from linproof.policy.site import Floor, Learned, Policy, highest_floor, over_default

# The shares of a nominal rate below which a measurement warns and fails.
_PCIE_SHARES, _MEMORY_SHARES, _PORT_SHARES = (0.6, 0.4), (0.7, 0.55), (0.8, 0.65)
_NVLINK_SHARES, _ALL_REDUCE_SHARES = (0.7, 0.5), (0.6, 0.4)
# The same for Linpack. Another program's result says less about linproof's rate than its own result does.
_OWN_SHARES, _PUBLISHED_SHARES, _DATA_SHEET_SHARES = (0.9, 0.75), (0.8, 0.6), (0.5, 0.33)


class Expectation(NamedTuple):
    floor: Floor
    # Where the floor comes from, in words that can follow "from".
    source: str
    typical_gflops: float | None = None


class _Reference(NamedTuple):
    model: str
    is_single_gpu: bool
    # GFLOP/s per GPU, by the order of one GPU's part of the matrix. It does not apply below the first order.
    curve: tuple[tuple[int, float], ...]
    source: str
    shares: tuple[float, float] = _PUBLISHED_SHARES


_H100 = r"\bH100 .*(HBM3|SXM)"
_H100_CURVE = (32_768, 47_000), (92_160, 52_900)
# linproof's own results are in docs/performance.md. The published ones are of runs that fill the memory.
_REFERENCES = (
    _Reference(_H100, True, _H100_CURVE, "linproof's measurement on an H100 SXM at 700 W", _OWN_SHARES),
    _Reference(_H100, False, ((80_000, 45_700),), "a published result of NVIDIA's HPL on 8 H100s"),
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


def default_expectation(policy: Policy, gpus: Sequence[Gpu], n: int, *, is_full_size: bool) -> Expectation | None:
    """Return the floor from a reference result or else the data sheet, or None if the policy slows the GPUs down."""
    if not gpus or gpus[0].is_mig_device:
        return None
    wanted, default_watts = policy.for_gpu(gpus[0]), gpus[0].readings and gpus[0].readings.default_power_limit_watts
    # A clock that is locked at its maximum slows nothing down.
    is_locked_low = (wanted.clock_mhz or math.inf) < (gpus[0].max_clock_mhz or math.inf)
    if is_locked_low or (wanted.power_limit_watts or math.inf) < (default_watts or math.inf):
        return None
    if expected := sourced_expectation([gpu.name for gpu in gpus], n):
        return expected
    if len(gpus) == 1 and is_full_size and (peak := data_sheet_gflops(gpus[0])):
        return Expectation(Floor(*(share * peak for share in _DATA_SHEET_SHARES)), "the data sheet's peak")
    return None


def with_default(own: Floor | None, learned: Learned | None, default: Expectation | None) -> Expectation | None:
    """Combine the floors. The policy's own floor replaces the default, and a learned limit can only raise it."""
    base = over_default(own, default.floor if default else None)
    floor = highest_floor(base, learned.linpack_gflops if learned else None)
    if floor is None or floor == Floor():
        return None
    if learned and floor != base:
        return Expectation(floor, f"the limit learned at N = {learned.n:,}", learned.median_gflops)
    return default if default and floor == default.floor else Expectation(floor, "the policy")


def site_expectation(
    policy: Policy, hardware: str, gpus: Sequence[str | None], n: int, *, is_full_size: bool
) -> Expectation | None:
    """Return the floor from the policy alone. Its `linpack_gflops` applies only to one GPU at full size."""
    learned = policy.learned_for(hardware, n)
    own = policy.for_gpu(Gpu(0, name=gpus[0])).linpack_gflops if len(gpus) == 1 and is_full_size else None
    return with_default(own, learned, None)


def _floor(nominal: float | None, shares: tuple[float, float]) -> Floor | None:
    return Floor(*(round(share * nominal, 1) for share in shares)) if nominal else None


def host_floor(gpu: Gpu) -> Floor | None:
    """Return the floor in GB/s for the PCIe link as it is. Another rule finds a link that is too narrow or slow."""
    if gpu.readings is None or bypasses_pcie(gpu):
        return None
    lanes = gpu.readings.pcie_width or 0
    return _floor(GIGATRANSFERS.get(gpu.readings.pcie_max_generation or 0, 0) * lanes / 8, _PCIE_SHARES)


def memory_floor(gpu: Gpu) -> Floor | None:
    return _floor(data_sheet_memory_bandwidth(gpu), _MEMORY_SHARES)


def _nvlink_rate(machine: Machine, gpu: Gpu, others: Sequence[Gpu]) -> int | None:
    """Return the total GB/s from `gpu` to `others`. Without a switch, its links are divided among its neighbours."""
    neighbours = {peer.index for peer in gpu.peers if peer.nvlink}
    if not neighbours.issuperset(other.index for other in others):
        return None
    links = (gpu.readings and gpu.readings.nvlinks_up) or data_sheet_nvlinks(gpu) or 0
    has_switch = machine.pci_devices_of("nvswitch") or (gpu.readings and gpu.readings.fabric_state)
    return nvlink_bandwidth(gpu) * (links if has_switch else links // len(neighbours) * len(others))


def peer_floor(machine: Machine, source: Gpu, target: Gpu) -> Floor | None:
    """Return the floor in GB/s over NVLink. Over PCIe there is none, since healthy rates vary too much by host."""
    return _floor(_nvlink_rate(machine, source, [target]), _NVLINK_SHARES)


def all_reduce_floor(machine: Machine, gpus: Sequence[Gpu]) -> Floor | None:
    """Return the floor in GB/s, or None unless NVLink joins every two of the GPUs."""
    rates = (_nvlink_rate(machine, gpu, [other for other in gpus if other is not gpu]) or 0 for gpu in gpus)
    return _floor(min(rates), _ALL_REDUCE_SHARES)


def port_floor(nominal_rate: float | None) -> Floor | None:
    return _floor(nominal_rate, _PORT_SHARES)
