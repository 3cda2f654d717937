"""The default floors of products, copies and collectives: shares of a measured or nominal rate of the hardware."""

import re
from collections.abc import Sequence

from linproof.hardware.machine import Gpu, Machine
from linproof.hardware.nvidia.data_sheets import (
    bypasses_pcie,
    data_sheet_memory_bandwidth,
    data_sheet_nvlinks,
    nvlink_bandwidth,
    peak_gflops,
)
from linproof.hardware.precision import Precision
from linproof.hardware.readings import GIGATRANSFERS
from linproof.policy.floors import H100_SXM, Expectation
from linproof.policy.site import Floor

# The shares of a nominal rate below which a measurement warns and fails.
_PCIE, _MEMORY, _PORT = Floor(0.6, 0.4), Floor(0.7, 0.55), Floor(0.8, 0.65)
_NVLINK, _ALL_REDUCE = Floor(0.7, 0.5), Floor(0.6, 0.4)
_OWN_GEMM, _PEAK = Floor(0.88, 0.75), Floor(0.4, 0.2)
# linproof's own results in GFLOP/s, rounded. docs/performance.md has the method.
_H100_GEMM: dict[Precision, float] = {
    "fp64": 53_000,
    "fp32": 53_000,
    "tf32": 370_000,
    "fp16": 660_000,
    "bf16": 690_000,
    "fp8": 1_340_000,
    "int8": 1_430_000,
}


def _share_of(nominal: float | None, shares: Floor, source: str, *, can_fail: bool = True) -> Expectation | None:
    if not nominal:
        return None
    warn, fail = (share and round(share * nominal, 1) for share in (shares.warn, shares.fail))
    return Expectation(Floor(warn, fail if can_fail else None), source)


def gemm_floor(gpu: Gpu, precision: Precision) -> Expectation | None:
    if re.search(H100_SXM, gpu.name or "", re.I) and not gpu.is_mig_device:
        return _share_of(_H100_GEMM[precision], _OWN_GEMM, "linproof's measurement on an H100 SXM at 700 W")
    # On many GPUs cuBLAS has no fast kernel for INT8, or the published peaks disagree.
    return _share_of(peak_gflops(gpu, precision), _PEAK, "the GPU's peak", can_fail=precision != "int8")


def host_floor(gpu: Gpu) -> Expectation | None:
    """Return the floor in GB/s for the PCIe link as it is. Another rule finds a link that is too narrow or slow."""
    if gpu.readings is None or bypasses_pcie(gpu):
        return None
    rate = GIGATRANSFERS.get(gpu.readings.pcie_max_generation or 0, 0) * (gpu.readings.pcie_width or 0) / 8
    return _share_of(rate, _PCIE, "the rate of its PCIe link")


def memory_floor(gpu: Gpu) -> Expectation | None:
    return None if gpu.is_mig_device else _share_of(data_sheet_memory_bandwidth(gpu), _MEMORY, "the data sheet")


def nvlinks_of(gpu: Gpu) -> int:
    return (gpu.readings and gpu.readings.nvlinks_up) or data_sheet_nvlinks(gpu) or 0


def _nvlink_rate(machine: Machine, gpu: Gpu, others: Sequence[Gpu]) -> int:
    """Return the total GB/s from `gpu` to `others`. Without a switch, its links are divided among its neighbours."""
    neighbours = {peer.index for peer in gpu.peers if peer.nvlink}
    if not neighbours.issuperset(other.index for other in others):
        return 0
    links = min(map(nvlinks_of, (gpu, *others)))
    has_switch = machine.pci_devices_of("nvswitch") or (gpu.readings and gpu.readings.fabric_state)
    return nvlink_bandwidth(gpu) * (links if has_switch else links // len(neighbours) * len(others))


def peer_floor(machine: Machine, source: Gpu, target: Gpu) -> Expectation | None:
    """Return the floor in GB/s over NVLink. Over PCIe there is none, since healthy rates vary too much by host."""
    return _share_of(_nvlink_rate(machine, source, [target]), _NVLINK, "the rate of its NVLinks")


def _slowest_nvlink_rate(machine: Machine, gpus: Sequence[Gpu]) -> int:
    """Return the GB/s of the GPU that has the least, or 0 unless NVLink joins every two of the GPUs."""
    rates = (_nvlink_rate(machine, gpu, [other for other in gpus if other is not gpu]) for gpu in gpus)
    return min(rates) if gpus[1:] else 0


def node_collective_floor(machine: Machine, gpus: Sequence[Gpu], *, is_all_reduce: bool) -> Expectation | None:
    """Return the floor of the bus bandwidth. Only the all-reduce has enough published results to fail by."""
    rate = _slowest_nvlink_rate(machine, gpus)
    return _share_of(rate, _ALL_REDUCE, "the rate of its NVLinks", can_fail=is_all_reduce)


def cluster_collective_floor(machine: Machine, gpus: Sequence[Gpu], ports: Sequence[float]) -> Expectation | None:
    """Return the floor of a ring's bus bandwidth. `ports` are the GB/s of a node's ports, of which a GPU uses one."""
    rate = sum(ports[: len(gpus)])
    rate = min(rate, _slowest_nvlink_rate(machine, gpus)) if gpus[1:] else rate
    # A fabric may be oversubscribed by design.
    return _share_of(rate, _ALL_REDUCE, "the rate of a node's ports", can_fail=False)


def port_floor(nominal_rate: float | None) -> Floor | None:
    expected = _share_of(nominal_rate, _PORT, "the port's rate")
    return expected.floor if expected else None
