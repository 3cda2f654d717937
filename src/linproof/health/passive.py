"""A live node as the rules see it: its readings, with what earlier checks of this boot saw."""

from msgspec.structs import replace

from linproof.core.errors import LinproofError
from linproof.hardware.machine import Gpu, Machine
from linproof.hardware.readings import KernelLog
from linproof.hardware.snapshot import Wanted, take_snapshot
from linproof.hardware.system import boot_id, sysroot
from linproof.health import state
from linproof.health.history import Acknowledgement, History, after_acknowledging, after_seeing, samples_of
from linproof.health.rules.views import NodeView
from linproof.health.verdicts import Verdict
from linproof.policy.site import Policy


def look(site: Policy, wanted: Wanted, since: Machine | None = None) -> NodeView:
    """`since` is an earlier snapshot, against which the counters are then held."""
    root = sysroot()
    repaired = state.load_acknowledgement(boot := boot_id(root))
    history = after_seeing(History(boot), since) if since and since.system else state.load_history(boot)
    history = after_acknowledging(history, repaired)
    machine = take_snapshot(root, wanted._replace(log=history.log or KernelLog()))
    machine = replace(machine, gpus=tuple(_recognised(gpu, machine, history) for gpu in machine.gpus))
    return NodeView(machine, site, is_live=True, history=history, repaired=repaired)


def _recognised(gpu: Gpu, machine: Machine, history: History) -> Gpu:
    """A GPU that no longer answers cannot say who it is, just when its serial is needed."""
    if not gpu.error or (gpu.uuid and gpu.pci_address):
        return gpu
    taken = {other.pci_address for other in machine.gpus if other is not gpu}
    board = next((each for each in history.boards if each.index == gpu.index and each.address not in taken), None)
    if board:
        return replace(gpu, uuid=board.uuid, serial=board.serial, pci_address=board.address)
    # NVML numbers the GPUs in the order of the bus.
    if len(machine.gpus) != len(machine.pci_gpus) or machine.pci_gpus[gpu.index % len(machine.gpus)] in taken:
        return gpu
    address = machine.pci_gpus[gpu.index % len(machine.gpus)]
    logged = next((each for each in (machine.kernel_log or KernelLog()).boards if each.address == address), None)
    return replace(gpu, pci_address=address, **({"uuid": logged.uuid, "serial": logged.serial} if logged else {}))


def remember(node: NodeView) -> list[Verdict]:
    """A check that cannot remember is still a check: it says so, and goes on."""
    if node.history is None or node.machine.system is None:
        return []
    try:
        state.save_history(after_seeing(node.history, node.machine))
    except LinproofError as error:
        return [Verdict("history", node.host, skipped=f"Counters are not remembered. {error}")]
    return []


def acknowledge(node: NodeView, chosen: list[Gpu] | None) -> Acknowledgement:
    """All that has happened so far is declared repaired: to the chosen GPUs, or else anywhere on the node."""
    assert node.repaired
    machine, addresses = node.machine, {gpu.pci_address for gpu in chosen or ()}
    uuids = {gpu.uuid for gpu in chosen or ()}
    xids = (machine.kernel_log or KernelLog()).xids
    repaired = node.repaired.joined(
        Acknowledgement(
            node.repaired.boot_id,
            seconds=(machine.system.uptime_seconds or 0) if machine.system and chosen is None else 0,
            samples={key: sample for key, sample in samples_of(machine).items() if chosen is None or key in uuids},
            xids=tuple(xid.mark for xid in xids if chosen is None or xid.address in addresses),
        )
    )
    state.save_acknowledgement(repaired)
    return repaired
