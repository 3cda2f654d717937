"""The result of `linproof inventory`: a node's hardware, and the layouts of GPUs and NICs that cost speed."""

import dataclasses
from collections.abc import Iterator

from msgspec.structs import replace

from linproof.core.files import Document
from linproof.core.finding import Finding
from linproof.core.units import format_cpus
from linproof.hardware.live import with_cuda_order
from linproof.hardware.machine import Distance, Gpu, Machine, Nic, caveats_of
from linproof.hardware.nvidia.data_sheets import bypasses_pcie
from linproof.health.options import InventoryOptions
from linproof.health.passive import driver_timeout, read_node
from linproof.health.results import findings_of
from linproof.health.rules import presence
from linproof.health.rules.board import off_nvlink
from linproof.health.rules.judge import judge
from linproof.health.rules.views import NodeView
from linproof.launch.mpi_library import MpiBuild, mpi_on_path
from linproof.policy.site import Policy


def nearest_nics(machine: Machine, gpu: Gpu) -> list[Nic]:
    """Return the NICs that are nearest to a GPU, among those that are not down."""
    usable = [nic for nic in machine.nics if nic.active is not False and nic.name in gpu.nic_distances]
    least = min((gpu.nic_distances[nic.name] for nic in usable), default=None)
    return [nic for nic in usable if gpu.nic_distances[nic.name] == least]


def _gpus(indices: list[int]) -> str:
    return f"GPU{'s' if len(indices) > 1 else ''} {format_cpus(indices)}"


def costly_layouts(machine: Machine) -> Iterator[Finding]:
    host = machine.host or "node"
    domains = {gpu.index: gpu.nvlink_domain for gpu in machine.gpus}
    # A GPU that has lost its NVLinks has a finding of its own.
    faulty = {gpu.index for gpu in off_nvlink(machine)}
    # Within one NVLink domain, NCCL can route through other GPUs.
    pairs = [
        (gpu.index, peer)
        for gpu in machine.gpus
        for peer in gpu.peers
        if gpu.index < peer.index and not peer.nvlink and faulty.isdisjoint((gpu.index, peer.index))
        if gpu.nvlink_domain is None or gpu.nvlink_domain != domains.get(peer.index)
    ]
    if across := [(index, peer.index) for index, peer in pairs if peer.distance == Distance.SYS]:
        evidence = "Traffic between some GPUs, such as {} and {}, crosses sockets with no NVLink.".format(*across[0])
        fix = "Keep jobs that need few GPUs on one socket (Slurm: --gres-flags=enforce-binding)."
        yield Finding("p2p-across-sockets", "warn", host, evidence, fix)
    if refused := [(index, peer.index) for index, peer in pairs if peer.p2p is False and peer.distance != Distance.SYS]:
        evidence = "Some GPUs, such as {} and {}, cannot use P2P: copies go through host memory.".format(*refused[0])
        yield Finding("no-p2p", "warn", host, evidence, "GeForce cards never can. For others, see: linproof config")

    nearest = {
        gpu.index: gpu.nic_distances[nics[0].name] for gpu in machine.gpus if (nics := nearest_nics(machine, gpu))
    }
    far = [index for index, distance in nearest.items() if distance == Distance.SYS]
    # Some drivers call every NIC far from the GPUs of all sockets, which cannot be true.
    if far and (len(far) < len(machine.gpus) or len({gpu.numa for gpu in machine.gpus}) == 1):
        evidence = f"Every NIC is on another socket than {_gpus(far)}, which slows GPUDirect RDMA or rules it out."
        yield Finding("nic-far-from-gpu", "warn", host, evidence, "Fit or cable a NIC on that socket.")
    if apart := [index for index, distance in nearest.items() if distance in (Distance.PHB, Distance.NODE)]:
        evidence = f"No NIC shares a PCIe switch with {_gpus(apart)}: RDMA passes through the CPU."
        yield Finding("nic-not-on-switch", "info", host, evidence)

    slow = [
        gpu.index
        for gpu in machine.gpus
        if gpu.readings
        and 0 < (gpu.readings.pcie_max_generation or 0) < (gpu.readings.pcie_gpu_generation or 0)
        and not bypasses_pcie(gpu)
    ]
    if slow:
        evidence = f"The slot is of an older PCIe generation than {_gpus(slow)}."
        yield Finding("slot-slower-than-gpu", "info", host, evidence)


class InventoryDocument(Document, frozen=True, kw_only=True):
    COMMANDS = "`linproof inventory`"

    machine: Machine
    # The MPI on PATH. It is None if there is none, and for a saved machine.
    mpi: MpiBuild | None
    findings: tuple[Finding, ...]


def take_inventory(
    options: InventoryOptions, saved: Machine | None = None, name: str | None = None
) -> InventoryDocument:
    """List the `saved` machine, or else this node. `name` is what to call it, in place of its own host name."""
    node = NodeView(saved, Policy()) if saved else read_node(Policy(), None, None, options.timeout, peers=True)
    node = dataclasses.replace(node, machine=replace(node.machine, host=name or node.machine.host))
    machine, mpi = node.machine, mpi_on_path() if node.is_live else None
    if node.is_live and not machine.stuck and not any(gpu.error for gpu in machine.gpus):
        machine = with_cuda_order(machine, driver_timeout(Policy(), options.timeout))
    # An inventory must report the GPUs that are missing from it.
    absences = findings_of(judge(node, None, presence.RULES, {}))
    return InventoryDocument(
        findings=(*absences, *costly_layouts(machine), *caveats_of(machine)), machine=machine, mpi=mpi
    )
