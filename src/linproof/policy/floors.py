"""What Linpack should give on some hardware at some size: by the site's limits, or else by a figure with a source."""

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
    nvlink_bandwidth,
    nvlinks_of_model,
)
from linproof.hardware.readings import GIGATRANSFERS
from linproof.policy.site import Floor, Learned, Policy, highest_floor, over_default


class Expectation(NamedTuple):
    floor: Floor
    # In words that follow "from".
    source: str
    typical_gflops: float | None = None


class _Figure(NamedTuple):
    model: str
    is_of_one_gpu: bool
    # GFLOP/s a GPU, by the order of one GPU's part of the matrix. Below the first there is no figure.
    curve: tuple[tuple[int, float], ...]
    source: str
    is_ours: bool = False


_H100 = r"\bH100 .*(HBM3|SXM)"
# Ours are those of docs/performance.md. The published ones are of runs that fill the memory.
_FIGURES = (
    _Figure(_H100, True, ((32_768, 47_000), (92_160, 52_900)), "linproof's measurement on an H100 SXM at 700 W", True),
    _Figure(_H100, False, ((80_000, 45_700),), "a published result of NVIDIA's HPL on 8 H100s"),
    _Figure(r"\bH200$", True, ((110_000, 49_150),), "a published result of NVIDIA's HPL on an H200"),
    _Figure(r"\bA100.*80GB", True, ((80_000, 17_000),), "a published result of NVIDIA's HPL on an A100 80 GB"),
)
# The shares of a figure below which a rate warns, and fails. Another program's figure says less of ours.
_OF_OURS, _OF_OTHERS, _OF_DATA_SHEET = (0.9, 0.75), (0.8, 0.6), (0.5, 0.33)


def _on_curve(curve: Sequence[tuple[int, float]], order: float) -> float:
    for (small, slow), (large, fast) in pairwise(curve):
        if order < large:
            return slow + (fast - slow) * math.log(order / small) / math.log(large / small)
    return curve[-1][1]


def sourced_expectation(gpus: Sequence[str | None], n: int) -> Expectation | None:
    """`gpus` holds the name of each."""
    if len(set(gpus)) != 1:
        return None
    order = n / math.sqrt(len(gpus))
    for figure in _FIGURES:
        is_like = re.search(figure.model, gpus[0] or "", re.I) and figure.is_of_one_gpu == (len(gpus) == 1)
        if is_like and order >= figure.curve[0][0]:
            gflops = len(gpus) * _on_curve(figure.curve, order)
            warn, fail = (share * gflops for share in (_OF_OURS if figure.is_ours else _OF_OTHERS))
            # How well linproof scales over several GPUs is not measured, so there the figure only warns.
            return Expectation(Floor(warn, fail if figure.is_of_one_gpu else None), figure.source, gflops)
    return None


def default_expectation(site: Policy, gpus: Sequence[Gpu], n: int, *, is_full_size: bool) -> Expectation | None:
    """A sourced figure, or else a share of the data sheet's, unless the policy holds these GPUs back."""
    if not gpus or gpus[0].is_mig_device:
        return None
    wanted, default_watts = site.for_gpu(gpus[0]), gpus[0].readings and gpus[0].readings.default_power_limit_watts
    # A lock at the greatest clock holds nothing back.
    is_locked_low = (wanted.clock_mhz or math.inf) < (gpus[0].max_clock_mhz or math.inf)
    if is_locked_low or (wanted.power_limit_watts or math.inf) < (default_watts or math.inf):
        return None
    if expected := sourced_expectation([gpu.name for gpu in gpus], n):
        return expected
    peak = data_sheet_gflops(gpus[0]) if len(gpus) == 1 and is_full_size else None
    return Expectation(Floor(*(share * peak for share in _OF_DATA_SHEET)), "the data sheet's peak") if peak else None


def with_default(own: Floor | None, learned: Learned | None, default: Expectation | None) -> Expectation | None:
    """The site's own floor takes the default's place. A learned limit only ever raises a floor."""
    base = over_default(own, default.floor if default else None)
    floor = highest_floor(base, learned.linpack_gflops if learned else None)
    if floor is None or floor == Floor():
        return None
    if learned and floor != base:
        return Expectation(floor, f"the limit learned at N = {learned.n:,}", learned.median_gflops)
    return default if default and floor == default.floor else Expectation(floor, "the policy")


def site_expectation(
    site: Policy, hardware: str, gpus: Sequence[str | None], n: int, *, is_full_size: bool
) -> Expectation | None:
    """The policy's own floor is for one GPU at full size."""
    learned = site.learned_for(hardware, n)
    own = site.for_gpu(Gpu(0, name=gpus[0])).linpack_gflops if len(gpus) == 1 and is_full_size else None
    return with_default(own, learned, None)


# The shares below which a rate warns, and fails.
_OF_PCIE = 0.6, 0.4
_OF_MEMORY = 0.7, 0.55
_OF_NVLINK = 0.7, 0.5
_OF_NVLINK_REDUCED = 0.6, 0.4
_OF_PORT = 0.8, 0.65


def _floor(nominal: float | None, shares: tuple[float, float]) -> Floor | None:
    return Floor(*(round(share * nominal, 1) for share in shares)) if nominal else None


def host_floor(gpu: Gpu) -> Floor | None:
    """By the link as it is. A link that is narrower or older than it should be is another rule's to find."""
    if gpu.readings is None or bypasses_pcie(gpu):
        return None
    lanes = gpu.readings.pcie_width or 0
    return _floor(GIGATRANSFERS.get(gpu.readings.pcie_max_generation or 0, 0) * lanes / 8, _OF_PCIE)


def memory_floor(gpu: Gpu) -> Floor | None:
    return _floor(data_sheet_memory_bandwidth(gpu), _OF_MEMORY)


def _over_nvlink(machine: Machine, gpu: Gpu, others: Sequence[Gpu]) -> int | None:
    """GB/s from it to these together. Without a switch, its links are divided among its neighbours."""
    neighbours = {peer.index for peer in gpu.peers if peer.nvlink}
    if not neighbours.issuperset(other.index for other in others):
        return None
    links = (gpu.readings and gpu.readings.nvlinks_up) or nvlinks_of_model(gpu) or 0
    devices = (machine.system and machine.system.pci) or ()
    has_switch = any(each.kind == "nvswitch" for each in devices) or (gpu.readings and gpu.readings.fabric_state)
    return nvlink_bandwidth(gpu) * (links if has_switch else links // len(neighbours) * len(others))


def peer_floor(machine: Machine, source: Gpu, target: Gpu) -> Floor | None:
    """None over PCIe, where sound rates differ too much with the host."""
    return _floor(_over_nvlink(machine, source, [target]), _OF_NVLINK)


def all_reduce_floor(machine: Machine, gpus: Sequence[Gpu]) -> Floor | None:
    """None unless NVLink joins every two of them."""
    rates = (_over_nvlink(machine, gpu, [other for other in gpus if other is not gpu]) or 0 for gpu in gpus)
    return _floor(min(rates), _OF_NVLINK_REDUCED)


def port_floor(nominal_rate: float | None) -> Floor | None:
    return _floor(nominal_rate, _OF_PORT)
