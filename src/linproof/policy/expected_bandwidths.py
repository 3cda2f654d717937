"""Default floors for bandwidth, as shares of what a link or memory could carry. docs/verdicts.md has the sources."""

from collections.abc import Sequence

from linproof.policy.gpus import bypasses_pcie, data_sheet_memory_bandwidth, nvlink_bandwidth, nvlinks_of_model
from linproof.policy.site import Floor
from linproof.records.machine import Gpu, Machine
from linproof.records.readings import GIGATRANSFERS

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
