"""`linproof inventory`."""

from collections.abc import Iterator, Sequence
from typing import Annotated, TypeAlias

from linproof import api
from linproof.cli.parameters import MORE_FILES, add_more_files, command
from linproof.cli.settings_text import summary_of
from linproof.cli.streams import print_new_findings
from linproof.cli.text import finding_text, table
from linproof.core.finding import failures
from linproof.core.options import Option
from linproof.core.text import count_of, printable
from linproof.core.units import format_bytes, format_cpus
from linproof.hardware.configuration import LABELS, settings_of
from linproof.hardware.machine import Gpu, Machine, Peer, known_number
from linproof.hardware.readings import Readings
from linproof.health.inventory import InventoryDocument, nearest_nics
from linproof.health.options import InventoryOptions
from linproof.launch.mpi_library import MpiBuild

Tree: TypeAlias = dict[str, "Tree"]
_LEGEND = (
    "NV: NVLink. PIX: one PCIe switch. PXB: several. PHB: a host bridge. NODE: two host bridges. SYS: across sockets."
    " *: no P2P.\n"
)
_DEEPEST_TREE = 32
_SHOWN_ELSEWHERE = ("gpu-model", "gpu-count", "cpu", "driver", "ports")


def _headline(machine: Machine) -> str:
    parts = [count_of(len(machine.gpus), "GPU")]
    if machine.cores:
        parts.append(count_of(len(machine.cores), "core") + (f" of {machine.cpu_model}" if machine.cpu_model else ""))
    parts += [count_of(len(machine.numa_nodes), "NUMA node")] if machine.numa_nodes else []
    parts += [f"driver {machine.driver_version}"] if machine.driver_version else []
    parts += ["CUDA up to {}.{}".format(*machine.cuda_version)] if machine.cuda_version else []
    return printable(f"{machine.host or 'node'}: {', '.join(parts)}") + "\n"


def _cuda_number(machine: Machine, gpu: Gpu) -> int | None:
    """Return a GPU's CUDA index. If all GPUs are of one model, CUDA numbers the working ones in bus order."""
    working = [each for each in machine.gpus if not each.error]
    if gpu.cuda_index is None and gpu in working and len({each.name for each in working}) == 1:
        return working.index(gpu)
    return gpu.cuda_index


def _boards(machine: Machine) -> str:
    rows: list[Sequence[object]] = []
    for gpu in machine.gpus:
        numbers = known_number(gpu), _cuda_number(machine, gpu), gpu.minor
        memory = gpu.memory_bytes and format_bytes(gpu.memory_bytes)
        rows.append((*numbers, gpu.name, memory, gpu.serial, gpu.pci_address, gpu.uuid))
        for device in gpu.mig_devices or ():
            memory = device.memory_bytes and format_bytes(device.memory_bytes)
            rows.append(("", "", "", f"  MIG {device.profile or 'device'}", memory, "", "", device.uuid))
    return table(("NVML", "CUDA", "minor", "model", "memory", "serial", "PCI", "UUID"), rows, None)


def _affinities(machine: Machine) -> str:
    rows = []
    for gpu in machine.gpus:
        nics = nearest_nics(machine, gpu)
        nearest = f"{', '.join(nic.name for nic in nics)} ({gpu.nic_distances[nics[0].name].name})" if nics else None
        readings = gpu.readings or Readings()
        generation, width = readings.pcie_max_generation, readings.pcie_width
        pcie = f"gen {generation} x{width}" if generation and width else None
        rows.append(
            (known_number(gpu), pcie, readings.nvlinks_up, gpu.numa, format_cpus(gpu.cpus or ()) or None, nearest)
        )
    return table(("GPU", "PCIe", "NVLinks", "NUMA", "local CPUs", "nearest NIC"), rows, None)


def _branches(tree: Tree, depth: int, prefix: str = "") -> Iterator[str]:
    for place, (name, below) in enumerate(sorted(tree.items()), 1):
        # Below a root port, bridges come in pairs: a switch's upstream port, and one of its downstream ports.
        kind = ("host bridge", "root port")[depth] if depth < 2 else ("switch", "port")[depth % 2]
        is_last = place == len(tree)
        branch, indent = ("", "") if depth == 0 else ("`- ", "   ") if is_last else ("|- ", "|  ")
        yield prefix + branch + printable(f"{kind} {name}" if below else name)
        yield from _branches(below, depth + 1, prefix + indent)


def _tree(machine: Machine) -> str:
    ends = [(gpu.bridges, f"GPU {gpu.index} {gpu.pci_address or ''}") for gpu in machine.gpus]
    ends += [(nic.bridges, f"NIC {nic.name} {nic.pci_address or ''}") for nic in machine.nics]
    tree: Tree = {}
    for bridges, name in ends:
        below = tree
        for part in (*bridges[:_DEEPEST_TREE], name.strip()) if bridges else ():
            below = below.setdefault(part, {})
    return "".join(f"{line}\n" for line in _branches(tree, 0))


def _route(peer: Peer | None) -> str | None:
    if peer is None or peer.nvlink:
        return "NV" if peer else None
    return ("?" if peer.distance is None else peer.distance.name) + ("*" if peer.p2p is False else "")


def _peers(machine: Machine) -> str:
    if not any(gpu.peers for gpu in machine.gpus):
        return ""
    rows = []
    for gpu in machine.gpus:
        peers = {peer.index: peer for peer in gpu.peers}
        rows.append((f"GPU {gpu.index}", *(_route(peers.get(other.index)) for other in machine.gpus)))
    return table(("to", *(str(gpu.index) for gpu in machine.gpus)), rows, None) + _LEGEND


def _nics(machine: Machine) -> str:
    states = {True: "active", False: "down", None: None}
    rows = [
        (nic.name, states[nic.active], nic.gigabits and f"{nic.gigabits:g} Gb/s", nic.link_layer, nic.numa)
        for nic in machine.nics
    ]
    return table(("NIC", "state", "rate", "link", "NUMA"), rows, None) if rows else ""


def _mpi(mpi: MpiBuild | None) -> str:
    if mpi is None:
        return "MPI: there is no mpirun or mpiexec on PATH.\n"
    aware = {True: "is CUDA-aware", False: "is not CUDA-aware", None: "does not say whether it is CUDA-aware"}
    switch = f" (it must be switched on with {mpi.switch})" if mpi.switch else ""
    text = f"MPI: {mpi.name or 'an unknown MPI'} ({mpi.launcher}) {aware[mpi.cuda_aware]}{switch}."
    return f"{printable(text)} linproof itself does not need that.\n"


def _configuration(machine: Machine) -> str:
    """Return the firmware, software and modes. The other tables have the GPUs' and CPUs' models and counts."""
    summary = summary_of(settings_of(machine))
    rows = [
        (label, summary[name]) for name, label in LABELS.items() if name in summary and name not in _SHOWN_ELSEWHERE
    ]
    return table(("setting", "value"), rows, None) if rows else ""


class InventoryCommandOptions(InventoryOptions, frozen=True, kw_only=True):
    """The options of `linproof.inventory`, and one that only chooses how the result is printed."""

    verbose: Annotated[bool, Option("Of many nodes, list every configuration and finding.", short_flag="-v")] = False


@command(InventoryCommandOptions, [MORE_FILES], add_more_files)
def inventory(options: InventoryCommandOptions) -> int:
    """List the GPUs, NICs and firmware of this node, or of many. Its JSON serves as a --machine file."""
    answer = api.inventory.with_options(options, print_new_findings)
    if not isinstance(found := answer.found, InventoryDocument):
        from linproof.cli.fleet_inventory import fleet_inventory_text

        answer.write(fleet_inventory_text(found.document, verbose=options.verbose))
        return found.interruption.exit_status if found.interruption else int(bool(failures(found.document.findings)))
    machine, findings = found.machine, found.findings
    gpu_tables = (_boards(machine), _affinities(machine)) if machine.gpus else ()
    parts = (_headline(machine), *gpu_tables, _tree(machine), _peers(machine), _nics(machine), _configuration(machine))
    mpi = _mpi(found.mpi) if options.machine is None else ""
    answer.write("\n".join(filter(None, (*parts, mpi, "".join(map(finding_text, findings))))))
    return int(bool(failures(findings)))
