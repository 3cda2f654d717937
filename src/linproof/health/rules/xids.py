"""The rule for the kernel log's Xids. It separates application errors from hardware faults."""

from collections.abc import Iterator

from msgspec.structs import replace

from linproof.hardware.machine import Gpu
from linproof.hardware.nvidia.xids import ALWAYS_FATAL_SXIDS, FELL_OFF, SXID_COOLED, SXID_TOO_HOT, meaning_of
from linproof.hardware.readings import KernelLog, Xid
from linproof.health.rules.memory import recovery_fault
from linproof.health.rules.presence import NO_NUMBER, board_at
from linproof.health.rules.views import ONCE_REPAIRED, Answers, Fault, Measured, NodeView, NotAsked, Rule, needs_root

_LOG_UNREADABLE = (
    "The kernel's log cannot be read. That needs CAP_SYSLOG, kernel.dmesg_restrict=0, or the group systemd-journal."
    " Or give --kernel-log."
)


def _logged_gpu(node: NodeView, log: KernelLog, address: str) -> Gpu:
    """Return the GPU that the log has at this address. The board may have been swapped since the log was saved."""
    gpu, logged = board_at(node, address), next((board for board in log.boards if board.address == address), None)
    if logged is None or logged.uuid in (None, gpu.uuid):
        return replace(gpu, serial=gpu.serial or (logged and logged.serial))
    return replace(gpu, uuid=logged.uuid, serial=logged.serial)


def _was_reset(log: KernelLog, gpu: Gpu) -> bool:
    """Return whether the log asked for a recovery that the driver no longer asks for."""
    asked = any(xid.recovery_action for xid in log.xids if xid.address == gpu.pci_address)
    return log.is_live and asked and not gpu.error and gpu.readings is not None and gpu.readings.recovery_action == 0


def _quoted(xid: Xid) -> str:
    times = f", {xid.count:,} times; the last" if xid.count > 1 else ""
    return f'{times}: "{xid.text}"' if xid.text else times.partition(";")[0]


def _kernel_log(node: NodeView) -> Answers:
    if (log := node.machine.kernel_log) is None:
        node.require_gpus()
        if node.machine.system is None and not node.is_live:
            raise NotAsked("No log was given with --kernel-log.")
        raise needs_root(_LOG_UNREADABLE)
    faults = list(_xids(node, log))
    yield from faults
    serious = sum(fault.severity == "fail" for fault in faults)
    yield Measured(f"{serious:,}", serious)


def _xids(node: NodeView, log: KernelLog) -> Iterator[Fault]:
    repaired, harmless = node.repaired.xids if node.repaired else (), node.policy.harmless_xids or ()
    xids = [xid for xid in log.xids if xid.mark not in repaired and xid.code not in harmless]
    for xid in (xid for xid in xids if not xid.of_switch):
        gpu = _logged_gpu(node, log, xid.address)
        is_another_tenants = log.is_live and node.machine.in_container and gpu.index == NO_NUMBER and node.machine.gpus
        if is_another_tenants or _was_reset(log, gpu):
            continue
        if xid.recovery_action:
            if not (gpu.readings and gpu.readings.recovery_action):
                yield recovery_fault(xid.recovery_action, f"Xid 154{_quoted(xid)}. It")._replace(gpu=gpu)
            continue
        kind, severity, words, action = meaning_of(xid.code, xid.count, xid.fatal)
        fix = action if severity == "info" else f"{action.removesuffix('.')}. {ONCE_REPAIRED}"
        yield Fault(f"xid-{kind}", severity, f"Xid {xid.code}, {words}{_quoted(xid)}", fix, gpu)
    yield from _switches(xids)


def _switches(in_order: list[Xid]) -> Iterator[Fault]:
    by_code: dict[int, list[Xid]] = {}
    for event in (xid for xid in in_order if xid.of_switch):
        by_code.setdefault(event.code, []).append(event)
    for code, same in by_code.items():
        last = same[-1]
        evidence = f'SXid {code} on NVSwitch {", ".join(each.address for each in same)}: "{last.text}"'
        earlier = in_order[: in_order.index(same[0])]
        fallen = next((xid for xid in earlier if xid.code == FELL_OFF and not xid.of_switch), None)
        if code == SXID_TOO_HOT:
            cooled = {xid.address: place for place, xid in enumerate(in_order) if xid.code == SXID_COOLED}
            if any(in_order.index(hot) > cooled.get(hot.address, -1) for hot in same):
                yield Fault("sxid-too-hot", "warn", evidence, "Check the cooling of the GPU baseboard.")
        elif code not in ALWAYS_FATAL_SXIDS and not any(each.fatal for each in same):
            yield Fault("sxid-notice", "info", evidence)
        elif fallen and code not in ALWAYS_FATAL_SXIDS:
            yield Fault("sxid-notice", "info", f"{evidence} It follows from Xid 79 on {fallen.address}.")
        else:
            fix = f"Drain the node, and reset all its GPUs and switches or reboot. {ONCE_REPAIRED}"
            yield Fault("sxid-fatal", "fail", evidence, fix)


RULES = {"kernel-log": Rule(_kernel_log, "no hardware Xid", source="the kernel's log")}
