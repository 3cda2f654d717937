"""The metrics of a health check: dcgm-exporter's, with its names and labels, and linproof's own."""

from collections import Counter
from collections.abc import Iterator, Sequence

from linproof.hardware.machine import Gpu, Machine
from linproof.hardware.nvidia.xids import meaning_of
from linproof.hardware.readings import ClockEvent
from linproof.health.history import History
from linproof.health.monitor.points import Metric, Point, host_labels
from linproof.health.monitor.rdma import port_labels
from linproof.health.results import CheckResult
from linproof.health.rules.ports import port_of
from linproof.health.rules.views import NodeView

_MIB = 2**-20


def _dcgm(name: str, text: str, kind: str = "gauge") -> Metric:
    return Metric(f"DCGM_FI_{name}", kind, text)


_FREE, _USED = _dcgm("DEV_FB_FREE", "Free memory, in MiB."), _dcgm("DEV_FB_USED", "Memory in use, in MiB.")
_READINGS = {
    "sm_clock_mhz": _dcgm("DEV_SM_CLOCK", "SM clock, in MHz."),
    "memory_clock_mhz": _dcgm("DEV_MEM_CLOCK", "Memory clock, in MHz."),
    "temperature": _dcgm("DEV_GPU_TEMP", "The GPU's temperature, in C."),
    "memory_temperature": _dcgm("DEV_MEMORY_TEMP", "The memory's temperature, in C."),
    "power_watts": _dcgm("DEV_POWER_USAGE", "Power drawn, in W."),
    "power_limit_watts": _dcgm("DEV_ENFORCED_POWER_LIMIT", "The power limit in force, in W."),
    "energy_millijoules": _dcgm("DEV_TOTAL_ENERGY_CONSUMPTION", "Energy since the driver loaded, in mJ.", "counter"),
    "pcie_replays": _dcgm("DEV_PCIE_REPLAY_COUNTER", "PCIe packets sent again.", "counter"),
    "pcie_generation": _dcgm("DEV_PCIE_LINK_GEN", "The PCIe link's generation now; it falls at idle."),
    "pcie_width": _dcgm("DEV_PCIE_LINK_WIDTH", "The PCIe link's lanes."),
    "gpu_percent": _dcgm("DEV_GPU_UTIL", "Percent of the time in which a kernel ran."),
    "memory_percent": _dcgm("DEV_MEM_COPY_UTIL", "Percent of the time in which memory was read or written."),
    "encoder_percent": _dcgm("DEV_ENC_UTIL", "Percent of the time in which the video encoder ran."),
    "decoder_percent": _dcgm("DEV_DEC_UTIL", "Percent of the time in which the video decoder ran."),
    "reserved_bytes": _dcgm("DEV_FB_RESERVED", "Memory that the driver keeps, in MiB."),
    "vgpu_licensed": _dcgm("DEV_VGPU_LICENSE_STATUS", "1 if a virtual GPU is licensed."),
    "corrected_rows": _dcgm("DEV_CORRECTABLE_REMAPPED_ROWS", "Rows remapped after corrected errors.", "counter"),
    "uncorrected_rows": _dcgm("DEV_UNCORRECTABLE_REMAPPED_ROWS", "Rows remapped for uncorrected errors.", "counter"),
    "remap_failed": _dcgm("DEV_ROW_REMAP_FAILURE", "1 if a row could not be remapped."),
    "remap_pending": _dcgm("DEV_ROW_REMAP_PENDING", "1 if a remapping waits for a reset."),
    "corrected_errors": _dcgm("DEV_ECC_SBE_VOL_TOTAL", "Corrected errors since the driver loaded.", "counter"),
    "uncorrected_errors": _dcgm("DEV_ECC_DBE_VOL_TOTAL", "Uncorrected errors since the driver loaded.", "counter"),
    "lifetime_corrected_errors": _dcgm("DEV_ECC_SBE_AGG_TOTAL", "Lifetime corrected errors.", "counter"),
    "lifetime_uncorrected_errors": _dcgm("DEV_ECC_DBE_AGG_TOTAL", "Lifetime uncorrected errors.", "counter"),
    "single_bit_pages": _dcgm("DEV_RETIRED_SBE", "Pages retired after single-bit errors.", "counter"),
    "double_bit_pages": _dcgm("DEV_RETIRED_DBE", "Pages retired after double-bit errors.", "counter"),
    "retirement_pending": _dcgm("DEV_RETIRED_PENDING", "1 if a retirement waits for a reset.", "counter"),
    "power_cap_ns": _dcgm("DEV_POWER_VIOLATION", "Time at the power cap, in ns.", "counter"),
    "sw_thermal_ns": _dcgm("DEV_THERMAL_VIOLATION", "Time for which heat lowered the clocks, in ns.", "counter"),
    "clock_events": _dcgm("DEV_CLOCKS_EVENT_REASONS", "NVML's bits for why the clocks are held down."),
    "engine_active": _dcgm("PROF_GR_ENGINE_ACTIVE", "Share of the time in which the compute engine ran."),
    "tensor_active": _dcgm("PROF_PIPE_TENSOR_ACTIVE", "Share of the cycles in which tensor cores ran."),
    "memory_active": _dcgm("PROF_DRAM_ACTIVE", "Share of the cycles in which memory moved data."),
    "pcie_sent": _dcgm("PROF_PCIE_TX_BYTES", "Bytes a second sent over PCIe."),
    "pcie_received": _dcgm("PROF_PCIE_RX_BYTES", "Bytes a second received over PCIe."),
    "nvlinks_up": Metric("linproof_gpu_nvlinks_up", "gauge", "NVLinks that are up."),
}
# dcgm-exporter calls this a counter, although DCGM gives it a rate.
_NVLINK_RATE = _dcgm("DEV_NVLINK_BANDWIDTH_TOTAL", "The rate over all NVLinks, both ways, in 1,000 KiB/s.", "counter")
_NVLINK_BYTES = Metric("linproof_gpu_nvlink_bytes_total", "counter", "Data over all NVLinks, both ways.")
_LAST_XID = _dcgm("DEV_XID_ERRORS", "The latest Xid since the last boot or reset, or 0.")
_INFO = Metric("linproof_gpu_info", "gauge", "Always 1; the labels hold the board's serial and VBIOS.")
_UP = Metric("linproof_gpu_up", "gauge", "1 if the GPU answers, and 0 if it is lost or stuck.")
_STUCK = Metric("linproof_driver_stuck", "gauge", "1 if a call to the driver has not returned.")
_EVENT = Metric("linproof_gpu_clock_event", "gauge", "1 while this reason holds the clocks down.")
_XIDS = Metric("linproof_xids_total", "counter", "Xids and SXids since the last boot or reset.")
_LOG = Metric("linproof_kernel_log_readable", "gauge", "0 if Xids cannot be seen.")
_FINDING = Metric("linproof_finding", "gauge", "1 for as long as `linproof check` finds this.")
_FINDINGS = Metric("linproof_findings", "gauge", "How many findings have this severity.")
_SKIPPED = Metric("linproof_checks_skipped", "gauge", "How many checks could not be made.")


def _labels(machine: Machine, gpu: Gpu) -> dict[str, str]:
    labels = {
        "gpu": str(gpu.index) if gpu.index >= 0 else None,
        "UUID": gpu.uuid,
        "pci_bus_id": gpu.pci_address and gpu.pci_address.upper().zfill(16),
        "device": None if gpu.minor is None else f"nvidia{gpu.minor}",
        "modelName": gpu.name,
        "DCGM_FI_DRIVER_VERSION": machine.driver_version,
    }
    return {name: value for name, value in labels.items() if value} | host_labels(machine.host or "")


def _memory(gpu: Gpu, labels: dict[str, str]) -> Iterator[Point]:
    """Yield free and used memory. Under MIG it is given only per device, so that a sum counts nothing twice."""
    used = gpu.readings.used_bytes if gpu.readings else None
    parts = [(labels, gpu.free_bytes, used)] if not gpu.mig_devices else []
    for device in {device.instance: device for device in gpu.mig_devices or ()}.values():
        used = device.memory_bytes - device.free_bytes if device.memory_bytes and device.free_bytes else None
        mig = {"GPU_I_PROFILE": device.profile or "", "GPU_I_ID": str(device.instance)}
        parts.append((labels | mig, device.free_bytes, used))
    for its_labels, *amounts in parts:
        for metric, amount in zip((_FREE, _USED), amounts, strict=True):
            if amount is not None:
                yield Point(metric, its_labels, int(amount * _MIB))


def _gpu_points(machine: Machine, gpu: Gpu) -> Iterator[Point]:
    labels, readings = _labels(machine, gpu), gpu.readings
    yield Point(_UP, labels, not gpu.error)
    yield Point(_INFO, labels | {"serial": gpu.serial or "", "vbios": (readings and readings.vbios) or ""}, 1)
    if log := machine.kernel_log:
        own = [xid for xid in log.xids if xid.address == gpu.pci_address and not xid.of_switch]
        code, words = (own[-1].code, meaning_of(own[-1].code, 1, own[-1].fatal).words) if own else (0, "No Error")
        yield Point(_LAST_XID, labels | {"err_code": str(code), "err_msg": words}, code)
    if gpu.error or readings is None:
        return
    for name, metric in _READINGS.items():
        if (value := getattr(readings, name)) is not None:
            yield Point(metric, labels, int(value * _MIB) if name == "reserved_bytes" else value)
    yield from _memory(gpu, labels)
    if readings.clock_events is not None:
        for event in ClockEvent:
            yield Point(_EVENT, labels | {"reason": str(event.name).lower()}, bool(readings.clock_events & event))


def _nvlink_traffic(machine: Machine, gpu: Gpu, history: History | None) -> Iterator[Point]:
    """Yield the data that the GPU's NVLinks have carried, and its rate since the previous sample or check."""
    if gpu.error or gpu.readings is None or (kibibytes := gpu.readings.nvlink_kibibytes) is None:
        return
    labels = _labels(machine, gpu)
    yield Point(_NVLINK_BYTES, labels, kibibytes << 10)
    if history is None or machine.system is None or gpu.key not in history.nvlink_kibibytes:
        return
    carried = kibibytes - history.nvlink_kibibytes[gpu.key]
    seconds = (machine.system.uptime_seconds or 0) - history.seconds
    # A reset of the GPU restarts the counter.
    if carried >= 0 and seconds > 0:
        yield Point(_NVLINK_RATE, labels, int(carried / seconds / 1000))


def _xids(machine: Machine) -> Iterator[Point]:
    gpus, counts = {gpu.pci_address: gpu for gpu in machine.gpus}, Counter[tuple[str, int, bool]]()
    for xid in machine.kernel_log.xids if machine.kernel_log else ():
        counts[xid.address, xid.code, xid.of_switch] += xid.count
    for (address, code, of_switch), count in counts.items():
        labels = _labels(machine, gpus.get(address, Gpu(-1, pci_address=address)))
        kind = "switch" if of_switch else meaning_of(code, count, None).kind
        yield Point(_XIDS, labels | {"code": str(code), "kind": kind}, count)


def is_fault(point: Point) -> bool:
    if point.metric in (_UP, _STUCK):
        return bool(point.value) == (point.metric is _STUCK)
    return point.metric is _FINDING and point.labels["severity"] == "fail"


def check_points(node: NodeView, results: Sequence[CheckResult]) -> Iterator[Point]:
    machine = node.machine
    host = host_labels(machine.host or "")
    yield Point(_STUCK, host, bool(machine.stuck) or any(gpu.stuck for gpu in machine.gpus))
    yield Point(_LOG, host, machine.kernel_log is not None)
    for gpu in machine.gpus:
        yield from _gpu_points(machine, gpu)
        yield from _nvlink_traffic(machine, gpu, node.history)
    yield from _xids(machine)
    # The evidence is not a label: its figures change, and each change would start a new time series.
    findings = {}
    for result in results:
        if finding := result.finding:
            board = _labels(machine, result.gpu) | {"serial": result.gpu.serial or ""} if result.gpu else host
            port = port_of(finding)
            findings[finding.subject, finding.id, finding.severity, port] = board | (port_labels(port) if port else {})
    for (_, kind, severity, _), labels in findings.items():
        yield Point(_FINDING, labels | {"id": kind, "severity": severity}, 1)
    for severity in ("fail", "warn", "info"):
        yield Point(_FINDINGS, host | {"severity": severity}, sum(key[2] == severity for key in findings))
    yield Point(_SKIPPED, host, sum(bool(result.skipped) for result in results))
