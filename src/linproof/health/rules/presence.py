"""Rules for whether the driver answers, and whether every GPU is present."""

from collections.abc import Sequence

from linproof.core.text import count_of
from linproof.hardware.kernel.records import Board
from linproof.hardware.machine import NO_NUMBER as NO_NUMBER
from linproof.hardware.machine import OFF_THE_BUS, Gpu, Machine
from linproof.health.rules import board as board_rules
from linproof.health.rules.views import NOT_IN_FILE, Absent, Answers, Fault, Measured, NodeView, NotAsked, Rule, Unknown
from linproof.launch.gpu_access import driver_obstacle

_PASSED_TO_A_GUEST = ("vfio-pci", "pci-stub")
_REBOOT = "Drain and reboot the node, and look for an Xid: dmesg | grep NVRM"
_INSPECT = "Drain and power-cycle the node. If it is still missing, inspect the board's power and seating."
_RESET_OR_REBOOT = "Look for an Xid (dmesg | grep NVRM). Then drain the node, and reset the GPU or reboot."
_FAN = "Check that its fan turns and is plugged in, and watch its temperature under load."
_CHECK_ALL_GPUS = "linproof check, on the host or in a job or container that has all of the node's GPUs"


def board_at(node: NodeView, address: str) -> Gpu:
    """Return the GPU at a PCI address, as the driver knows it, or else an earlier check or the kernel's log."""
    machine = node.machine
    if found := next((gpu for gpu in machine.gpus if gpu.pci_address == address), None):
        return found
    boards = (board for record in (node.history, machine.kernel_log) if record for board in record.boards)
    board = next((board for board in boards if board.address == address), Board(address))
    return Gpu(NO_NUMBER, uuid=board.uuid, serial=board.serial, pci_address=address)


def _gpus_on_the_bus(node: NodeView) -> list[str]:
    passed_on = {gpu.address for gpu in node.machine.pci_devices_of("gpu") if gpu.driver in _PASSED_TO_A_GUEST}
    return [address for address in node.machine.pci_gpus if address not in passed_on]


def _is_denied(node: NodeView) -> bool:
    return bool(node.machine.system and node.machine.system.gpus_denied)


def _evidence_of_gpus(node: NodeView) -> str | None:
    if on_the_bus := _gpus_on_the_bus(node):
        return f"PCI shows {count_of(len(on_the_bus), 'NVIDIA GPU')}"
    return f"The policy expects {count_of(node.policy.gpus, 'GPU')}" if node.policy.gpus else None


def _gpu_faults(gpu: Gpu) -> Answers:
    if gpu.stuck:
        yield Fault("driver-stuck", "fail", f"{gpu.error}.", _REBOOT, gpu)
    elif gpu.error == OFF_THE_BUS:
        yield Fault("gpu-lost", "fail", f"{OFF_THE_BUS}: lspci reads only ones from it.", _INSPECT, gpu)
    elif gpu.error:
        fix = _RESET_OR_REBOOT if "reset" in gpu.error.lower() else _INSPECT
        yield Fault("gpu-lost", "fail", f"It is out of order. The driver says: {gpu.error}.", fix, gpu)
    elif gpu.failed_readings:
        evidence = f"nvidia-smi shows an error in place of these readings: {', '.join(gpu.failed_readings)}."
        fix = _FAN if gpu.failed_readings == ("fan speed",) else _RESET_OR_REBOOT
        yield Fault("reading-failed", "warn", evidence, fix, gpu)


def _is_partial(machine: Machine) -> bool:
    """Return whether a saved machine leaves open if every GPU answers the driver."""
    if machine.smi_error or machine.is_excerpt or not all(gpu.name or gpu.error for gpu in machine.gpus):
        return True
    return machine.driver_version is None and machine.driver_error is None


def _saved_driver(node: NodeView) -> Answers:
    machine = node.machine
    for gpu in machine.gpus:
        yield from _gpu_faults(gpu)
    if machine.smi_error:
        # A live check starts faster without this table.
        from linproof.hardware.nvidia.smi_messages import explain

        message = explain(machine.smi_error)
        yield Fault(message.id, "fail", message.evidence(machine.smi_error), message.fix)
    raise Unknown(NOT_IN_FILE)


def _driver(node: NodeView) -> Answers:
    machine = node.machine
    if machine.stuck:
        yield Fault("driver-stuck", "fail", f"{machine.stuck}.", _REBOOT)
    elif not node.is_live and _is_partial(machine):
        yield from _saved_driver(node)
    elif machine.gpus:
        yield Measured(f"{sum(not gpu.error for gpu in machine.gpus)} of {len(machine.gpus)} answer")
        for gpu in machine.gpus:
            yield from _gpu_faults(gpu)
    elif _is_denied(node):
        reason = "This process may open no GPU: a job's cgroup hides them, or /dev/nvidia* is closed to it."
        raise Unknown(reason, _CHECK_ALL_GPUS)
    elif expectation := _evidence_of_gpus(node):
        kind, evidence, fix = driver_obstacle(machine, expectation)
        yield Fault(kind, "fail", evidence, fix)
    else:
        raise NotAsked("The node has no NVIDIA GPU, and the policy expects none.")


def _driver_version(node: NodeView) -> Answers:
    if (expected := node.policy.driver) is None:
        raise NotAsked("The policy does not say.")
    if node.policy.gpus == 0:
        node.require_gpus()
    if (version := node.machine.driver_version) is None:
        raise Absent("The driver's version is not known.")
    yield Measured(version)
    if not f"{version}.".startswith(f"{expected}."):
        evidence = f"The driver is {version}, and the policy expects {expected}."
        fix = "Install the same driver on all nodes of this type. If this is intended, correct the policy."
        yield Fault("driver-differs", "fail", evidence, fix)


def _unserved(node: NodeView, shown: int, on_the_bus: list[str]) -> Answers:
    """Fail the GPUs that are on the bus, and that the driver does not show."""
    only = f"the driver shows only {shown} of {len(on_the_bus)} GPUs."
    fix = f"If nvidia-smi ran in a job or container, run it on the host. {_INSPECT}" if node.machine.lspci else _INSPECT
    working = {gpu.pci_address for gpu in node.machine.gpus if gpu.pci_address or not gpu.error}
    if None in working or len(node.machine.gpus) < shown:
        yield Fault("gpus-missing", "fail", f"A GPU is on the PCI bus, but {only} The files do not say which.", fix)
        return
    for address in sorted(set(on_the_bus) - working):
        yield Fault("gpus-missing", "fail", f"It is on the PCI bus, but {only}", fix, board_at(node, address))


def _count(node: NodeView) -> Answers:
    machine, expected, on_the_bus = node.machine, node.policy.gpus, _gpus_on_the_bus(node)
    if machine.is_excerpt and machine.attached_gpus is None:
        raise Absent(NOT_IN_FILE)
    shown = max(len(machine.gpus), machine.attached_gpus or 0)
    # A job or a container is often given only some of the GPUs.
    confined = _is_denied(node) or bool(machine.in_container and on_the_bus)
    yield Measured(f"{shown}", shown)
    earlier = {board.address for board in node.history.boards} if node.history and not machine.in_container else set()
    gone = sorted(earlier - set(machine.pci_gpus) - {gpu.pci_address for gpu in machine.gpus})
    for address in gone:
        evidence = "It has left the PCI bus since an earlier check of this boot."
        yield Fault("gpus-missing", "fail", evidence, _INSPECT, board_at(node, address))
    if 0 < shown < len(on_the_bus) and not confined:
        yield from _unserved(node, shown, on_the_bus)

    present = max(shown, len(on_the_bus))
    evidence = f"The node has {count_of(present, 'GPU')}, and the policy expects {expected}."
    if expected is not None and present + len(gone) < expected and present:
        yield Fault("gpus-missing", "fail", evidence, f"Compare `linproof inventory` with a good node's. {_INSPECT}")
    elif expected is not None and present > expected:
        yield Fault("gpus-unexpected", "fail", evidence, "Correct the policy.")
    elif confined and shown < (total := max(len(on_the_bus), expected or 0)):
        raise Absent(f"This job or container is shown {shown} of {total} GPUs.", _CHECK_ALL_GPUS)
    elif not shown and (on_the_bus or expected):
        raise Absent("The driver shows no GPU.")
    elif shown and expected is None and not on_the_bus:
        raise NotAsked("Neither the PCI bus nor the policy says how many there should be.")
    elif expected is None and not node.is_live and machine.driver_version is None:
        raise NotAsked("The files do not hold both the driver's list and the PCI bus.")
    elif expected is None and machine.lspci and len(on_the_bus) < shown:
        raise NotAsked("The files hold only a part of the PCI bus.")


def granted_but_absent(names: Sequence[str], node: NodeView) -> Answers:
    """Fail because a job was given these GPUs, and the driver does not show them."""
    if _is_denied(node):
        raise Unknown("This process may not open all of the job's GPUs.")
    evidence = f"The job was given GPU {', '.join(names)}, which the driver does not show."
    yield Fault("gpus-missing", "fail", evidence, f"Compare gres.conf with `linproof inventory`. {_INSPECT}")


RULES = {
    "driver": Rule(_driver, "every GPU answers"),
    "gpu-count": Rule(_count, "as many as on the PCI bus", {"gpus": "{}"}, source="NVML and /sys"),
    "driver-version": Rule(_driver_version, keys={"driver": "{}"}),
    **board_rules.RULES,
}
