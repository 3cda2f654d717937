"""Reading a node for the rules, together with the history of this boot, and updating that history."""

import socket
from collections.abc import Sequence

from msgspec.structs import replace

from linproof.core.errors import LinproofError, bad_usage
from linproof.hardware.live import boot_id, sysroot
from linproof.hardware.machine import Gpu, Machine
from linproof.hardware.nvidia import visibility
from linproof.hardware.readings import KernelLog
from linproof.hardware.snapshot import SnapshotOptions, take_snapshot
from linproof.health import state
from linproof.health.history import Acknowledgement, History, after_acknowledging, after_seeing, samples_of
from linproof.health.results import CheckResult
from linproof.health.rules.views import NodeView
from linproof.policy.site import DEFAULT_TIMEOUT_SECONDS, Policy


def driver_timeout(policy: Policy, given: float | None) -> float:
    return given or policy.for_host(socket.gethostname()).timeout_seconds or DEFAULT_TIMEOUT_SECONDS


def read_node(
    policy: Policy, file: str | None, gpus: Sequence[str] | None, timeout: float | None, *, peers: bool = False
) -> NodeView:
    """Read the saved machine in `file`, or else this node."""
    if file is None:
        wanted = SnapshotOptions(driver_timeout(policy, timeout), visibility.as_gpu_numbers(gpus), peers=peers)
        return read_live_node(policy, wanted)
    # A live check starts faster without the readers of saved files.
    from linproof.hardware.saved import load_machine

    return NodeView(load_machine(file), policy)


def chosen_gpus(node: NodeView, names: Sequence[str] | None) -> list[Gpu] | None:
    """Return the GPUs with these names. None stands for the whole node."""
    absent = visibility.unmatched(node.machine, names or ())
    # If the driver has failed, report that, and not a wrong name.
    if absent and not (node.between_jobs or node.has_driver_failed):
        raise bad_usage("--gpus", f"The node shows no GPU {', '.join(absent)}.", "`linproof inventory` lists them.")
    return None if names is None else visibility.named_gpus(node.machine, names)


def read_live_node(policy: Policy, wanted: SnapshotOptions, since: Machine | None = None) -> NodeView:
    """Read this node. If `since` is given, counters are compared with that snapshot instead of the stored history."""
    root = sysroot()
    repaired = state.load_acknowledgement(boot := boot_id(root))
    history = after_seeing(History(boot), since) if since and since.system else state.load_history(boot)
    history = after_acknowledging(history, repaired)
    machine = take_snapshot(root, wanted._replace(log=history.log or KernelLog()))
    machine = replace(machine, gpus=tuple(_identified(gpu, machine, history) for gpu in machine.gpus))
    return NodeView(machine, policy, is_live=True, history=history, repaired=repaired)


def _identified(gpu: Gpu, machine: Machine, history: History) -> Gpu:
    """Fill in the address, UUID and serial of a GPU that no longer answers, from the history or the kernel's log."""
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


def remember(node: NodeView) -> list[CheckResult]:
    """Save the history. A failure does not stop the check: it is returned as a skipped result."""
    if node.history is None or node.machine.system is None:
        return []
    try:
        state.save_history(after_seeing(node.history, node.machine))
    except LinproofError as error:
        return [CheckResult("history", node.host, skipped=f"The counters were not saved. {error}")]
    return []


def acknowledge(node: NodeView, chosen: list[Gpu] | None) -> Acknowledgement:
    """Declare all errors so far repaired, on the chosen GPUs or else on the whole node."""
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
