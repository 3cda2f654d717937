"""A child that reads the GPUs every second, a thread for each, and the kernel's log now and then.

Where that log cannot be read, the Xids come from NVML's events.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from linproof.cluster.checkup import blames_of
from linproof.cluster.messages import Alert, Points, Watch
from linproof.cluster.records import DANGEROUS_EVENTS, Point
from linproof.core.messages import send
from linproof.hardware import kernel_log
from linproof.hardware.machine import Gpu, Machine
from linproof.hardware.nvidia import nvml
from linproof.hardware.nvidia.readings import read_vital_signs
from linproof.hardware.processes import without_mps_server
from linproof.hardware.readings import KernelLog, Readings, Xid
from linproof.hardware.system import sysroot
from linproof.health.rules import heat, xids
from linproof.health.rules.judge import judge
from linproof.health.rules.views import NodeView

_SAMPLE_SECONDS, _LOG_SECONDS = 1, 5
# Each sample with a slowdown counts up and each without counts down, so one that flickers lasts too.
_LASTING_SAMPLES = 10

Tell = Callable[[object], None]


def _watch_gpu(order: Watch, key: str, gpu: Gpu, tell: Tell) -> None:
    device, danger = nvml.open_gpu(gpu.index), 0
    events = device.xid_events() if device.handle and order.machine.kernel_log is None else None
    counts, told = Counter[int](), set[object]()
    while device.handle:
        codes, are_all = events.take() if events else ([], None)
        if codes:
            counts.update(codes)
            seen = (Xid(gpu.pci_address or "", code, "", count=count) for code, count in counts.items())
            _tell_of_xids(order, KernelLog(tuple(seen)), told, tell)
        signs, processes = read_vital_signs(device), device.processes()
        point = Point(
            key,
            signs.temperature,
            signs.power_watts,
            signs.sm_clock_mhz,
            signs.gpu_percent,
            signs.clock_events,
            signs.corrected_errors,
            signs.uncorrected_errors,
            # A board does not say on which of its MIG devices they are.
            None if processes is None or key != gpu.key else len(without_mps_server(sysroot(), processes)),
            are_all,
        )
        tell(Points((point,)))
        danger = danger + 1 if (signs.clock_events or 0) & DANGEROUS_EVENTS else max(danger - 1, 0)
        if danger == _LASTING_SAMPLES:
            _tell_of_slowdown(order, replace(gpu, readings=Readings(clock_events=signs.clock_events)), key, tell)
        time.sleep(_SAMPLE_SECONDS)


def _tell_of_slowdown(order: Watch, gpu: Gpu, key: str, tell: Tell) -> None:
    host = order.config.host
    node = NodeView(Machine(host, gpus=(gpu,)), order.config.policy, is_live=True)
    for blame in blames_of(host, judge(node, None, {}, {"clock-events": heat.RULES["clock-events"]})):
        finding = replace(blame.finding, evidence=f"{blame.finding.evidence} That lasted, so its load was stopped.")
        tell(Alert(replace(blame, finding=finding, gpu=key)))


def _tell_of_xids(order: Watch, log: KernelLog, told: set[object], tell: Tell) -> None:
    node = NodeView(replace(order.machine, kernel_log=log), order.config.policy, is_live=True)
    for blame in blames_of(order.config.host, judge(node, None, xids.RULES, {})):
        if (key := (blame.gpu, blame.finding.severity, blame.finding.evidence.partition(",")[0])) not in told:
            told.add(key)
            tell(Alert(blame))


def _watch_log(order: Watch, tell: Tell) -> None:
    """A node that then dies has no later checkup to tell of its Xids."""
    log = order.machine.kernel_log
    known, told = {xid.mark for xid in log.xids} if log else set(), set[object]()
    while log:
        time.sleep(_LOG_SECONDS)
        log = kernel_log.read_live(sysroot(), log) or log
        _tell_of_xids(order, KernelLog(tuple(xid for xid in log.xids if xid.mark not in known), log.boards), told, tell)


def watch(order: Watch) -> None:
    turn, boards = threading.Lock(), {gpu.index: gpu for gpu in order.machine.gpus}

    def tell(message: object) -> None:
        with turn:
            send(message)

    threads = [threading.Thread(target=_watch_log, args=(order, tell))]
    if not nvml.start():
        threads += (
            threading.Thread(target=_watch_gpu, args=(order, key, boards[index], tell))
            for key, index in order.gpus.items()
        )
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
