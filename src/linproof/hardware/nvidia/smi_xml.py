"""A machine as `nvidia-smi -q -x` describes it: its GPUs and their readings, and nothing of CPUs or links.

The readers of `nvidia-smi -q` and of the plain table build the same elements, so all three give the same findings.
"""

import re
from xml.etree.ElementTree import Element, SubElement

from linproof.hardware.machine import NO_NUMBER, ComputeMode, Gpu, Machine, MigDevice, pci_address
from linproof.hardware.nvidia.nvml import fabric_name
from linproof.hardware.nvidia.software import MPS_SERVER
from linproof.hardware.readings import ClockEvent, FabricFault, Readings
from linproof.hardware.saved_limits import check_count

_OUT_OF_ORDER = re.compile(r"GPU is lost|GPU requires (?:reset|restart)", re.IGNORECASE)
_FAILED = re.compile(r"\[?Unknown Error\]?|ERR!")
ERROR_VALUE = re.compile(rf"\[?(?:{_OUT_OF_ORDER.pattern}).*|{_FAILED.pattern}", re.IGNORECASE)
_NO_VALUE = re.compile(
    rf"\[?(N/A|Not Supported|Not Found|Insufficient Permissions)\]?|{ERROR_VALUE.pattern}|Requested functi.*|"
)
# One sensor can fail on a working GPU. A GPU that gives neither of these has stopped answering the driver.
_VITAL_READINGS = {"gpu_temp", "performance_state"}
_COMPUTE_MODES: dict[str | None, ComputeMode] = {
    "Default": "default",
    "Exclusive_Process": "exclusive",
    "Prohibited": "prohibited",
}
_CLOCK_EVENTS = {
    "gpu_idle": ClockEvent.IDLE,
    "applications_clocks_setting": ClockEvent.APPLICATION_CLOCKS,
    "sw_power_cap": ClockEvent.SW_POWER_CAP,
    "hw_slowdown": ClockEvent.HW_SLOWDOWN,
    "sync_boost": ClockEvent.SYNC_BOOST,
    "sw_thermal_slowdown": ClockEvent.SW_THERMAL,
    "hw_thermal_slowdown": ClockEvent.HW_THERMAL,
    "hw_power_brake_slowdown": ClockEvent.HW_POWER_BRAKE,
    "display_clocks_setting": ClockEvent.DISPLAY_CLOCKS,
}
# NVML's number for a word in each of nvidia-smi's texts. The first match counts.
_RECOVERY_ACTIONS = {"none": 0, "imex": 5, "p2p": 3, "drain": 4, "bus": 6, "system": 7, "reboot": 2, "": 1}
_FABRIC_STATES = {"not started": 1, "in progress": 2, "completed": 3}
_FABRIC_HEALTH = {"unhealthy": 2, "limited": 3, "healthy": 1}
# The element of each detail, and a pattern for the texts that show a fault.
_FABRIC_DETAILS = {
    FabricFault.DEGRADED_BANDWIDTH: ("bandwidth", "Degraded"),
    FabricFault.ROUTE_RECOVERY: ("route_recovery_in_progress", "True"),
    FabricFault.UNHEALTHY_ROUTE: ("route_unhealthy", "True"),
    FabricFault.TIMEOUT_RECOVERY: ("access_timeout_recovery", "True"),
    FabricFault.INCORRECT_CONFIGURATION: ("incorrect_configuration", "(?!None|False|Unknown).+"),
}
_MIB = 1 << 20


def put(element: Element, path: str, text: str) -> Element:
    """Set the text of the element at a path, and return that element. It is created if need be."""
    for tag in path.split("/"):
        child = element.find(tag)
        element = SubElement(element, tag) if child is None else child
    element.text = text
    return element


def _text(element: Element, *paths: str) -> str | None:
    """Return the text at the first path that has a value. The names differ between driver versions."""
    for path in paths:
        # Looking for a plain tag is ten times as fast as following a path.
        top, slash, _ = path.partition("/")
        if slash and element.find(top) is None:
            continue
        if not _NO_VALUE.fullmatch(text := " ".join(element.findtext(path, "").split())):
            return text
    return None


def _float(element: Element, *paths: str) -> float | None:
    digits = re.match(r"-?[0-9]{1,20}(\.[0-9]+)?", _text(element, *paths) or "")
    return float(digits[0]) if digits else None


def _number(element: Element, *paths: str, unit: int = 1) -> int | None:
    value = _float(element, *paths)
    return None if value is None else int(value) * unit


def _flag(element: Element, *paths: str) -> bool | None:
    """Return whether any of these paths is set, or None if none has a value."""
    texts = [text for path in paths if (text := _text(element, path))]
    return any(text in ("Yes", "Enabled", "True") for text in texts) if texts else None


def _number_for_text(element: Element, path: str, numbers: dict[str, int]) -> int | None:
    text = _text(element, path)
    return next((number for word, number in numbers.items() if text and word in text.lower()), None)


def _memory(element: Element) -> tuple[int | None, int | None]:
    return _number(element, "fb_memory_usage/total", unit=_MIB), _number(element, "fb_memory_usage/free", unit=_MIB)


def _ecc_errors(gpu: Element, span: str, kind: str, before_turing: str) -> int | None:
    parts = (part for part in gpu.iterfind(f"ecc_errors/{span}/*") if part.tag.split("_")[1:2] == [kind])
    counts = [count for part in parts if (count := _number(part, ".")) is not None]
    return sum(counts) if counts else _number(gpu, f"ecc_errors/{span}/{before_turing}/total")


def _clock_events(gpu: Element) -> int | None:
    states = {
        bit: _text(gpu, *(f"clocks_{word}_reasons/clocks_{word}_reason_{name}" for word in ("event", "throttle")))
        for name, bit in _CLOCK_EVENTS.items()
    }
    return sum(int(bit) for bit, state in states.items() if state == "Active") if any(states.values()) else None


def _recovery_action(gpu: Element) -> int | None:
    action = _number_for_text(gpu, "gpu_recovery_action", _RECOVERY_ACTIONS)
    required = _flag(gpu, "gpu_reset_status/reset_required", "gpu_reset_status/drain_and_reset_recommended")
    return int(required) if action is None and required is not None else action


def _fabric_status(gpu: Element) -> str | None:
    """Return how joining the fabric has ended. Here an error is the value itself."""
    status = gpu.findtext("fabric/status", "").strip()
    return status if _FAILED.fullmatch(status) else _text(gpu, "fabric/status")


def _fabric_faults(gpu: Element) -> tuple[str, ...] | None:
    faults = (
        fault.value
        for fault, (tag, pattern) in _FABRIC_DETAILS.items()
        if re.fullmatch(pattern, _text(gpu, f"fabric/health/{tag}") or "")
    )
    return tuple(faults) or None


def _readings(gpu: Element) -> Readings:
    def watts(*names: str) -> float | None:
        return _float(
            gpu, *(f"{group}//{name}" for name in names for group in ("gpu_power_readings", "power_readings"))
        )

    def slowdown_ns(reason: str) -> int | None:
        return _number(gpu, f"clocks_event_reasons_counters/clocks_event_reasons_counters_{reason}", unit=1000)

    link, virtualization = "pci/pci_gpu_link_info", _text(gpu, "gpu_virtualization_mode/virtualization_mode")
    return Readings(
        vbios=_text(gpu, "vbios_version"),
        part_number=_text(gpu, "board_part_number"),
        in_guest=None if virtualization is None else virtualization in ("Pass-Through", "VGPU"),
        recovery_action=_recovery_action(gpu),
        bar1_bytes=_number(gpu, "bar1_memory_usage/total", unit=_MIB),
        persistence=_flag(gpu, "persistence_mode"),
        accounting=_flag(gpu, "accounting_mode"),
        mig=_flag(gpu, "mig_mode/current_mig"),
        ecc=_flag(gpu, "ecc_mode/current_ecc"),
        ecc_after_reset=_flag(gpu, "ecc_mode/pending_ecc"),
        corrected_errors=_ecc_errors(gpu, "volatile", "correctable", "single_bit"),
        uncorrected_errors=_ecc_errors(gpu, "volatile", "uncorrectable", "double_bit"),
        lifetime_corrected_errors=_ecc_errors(gpu, "aggregate", "correctable", "single_bit"),
        lifetime_uncorrected_errors=_ecc_errors(gpu, "aggregate", "uncorrectable", "double_bit"),
        corrected_rows=_number(gpu, "remapped_rows/remapped_row_corr"),
        uncorrected_rows=_number(gpu, "remapped_rows/remapped_row_unc"),
        remap_pending=_flag(gpu, "remapped_rows/remapped_row_pending"),
        remap_failed=_flag(gpu, "remapped_rows/remapped_row_failure"),
        banks_without_spare=_number(gpu, "remapped_rows/row_remapper_histogram/row_remapper_histogram_none"),
        single_bit_pages=_number(gpu, "retired_pages/multiple_single_bit_retirement/retired_count"),
        double_bit_pages=_number(gpu, "retired_pages/double_bit_retirement/retired_count"),
        retirement_pending=_flag(gpu, "retired_pages/pending_retirement", "retired_pages/pending_blacklist"),
        sram_threshold_exceeded=_flag(gpu, "ecc_errors/aggregate/sram_threshold_exceeded"),
        repair_pending=_flag(gpu, "ecc_errors/channel_repair_pending", "ecc_errors/tpc_repair_pending"),
        unrepairable_memory=_flag(gpu, "ecc_errors/unrepairable_memory"),
        pcie_width=_number(gpu, f"{link}/link_widths/current_link_width"),
        pcie_max_width=_number(gpu, f"{link}/link_widths/max_link_width"),
        pcie_generation=_number(gpu, f"{link}/pcie_gen/current_link_gen"),
        pcie_max_generation=_number(gpu, f"{link}/pcie_gen/max_link_gen"),
        pcie_gpu_generation=_number(gpu, f"{link}/pcie_gen/max_device_link_gen"),
        pcie_replays=_number(gpu, "pci/replay_counter"),
        temperature=_number(gpu, "temperature/gpu_temp"),
        max_temperature=_number(gpu, "temperature/gpu_temp_max_gpu_threshold"),
        slowdown_temperature=_number(gpu, "temperature/gpu_temp_slow_threshold"),
        margin=_number(gpu, "temperature/gpu_temp_tlimit"),
        least_margin=_number(gpu, "temperature/gpu_temp_max_gpu_tlimit_threshold"),
        slowdown_margin=_number(gpu, "temperature/gpu_temp_slow_tlimit_threshold"),
        memory_temperature=_number(gpu, "temperature/memory_temp"),
        max_memory_temperature=_number(gpu, "temperature/gpu_temp_max_mem_threshold"),
        clock_events=_clock_events(gpu),
        power_cap_ns=slowdown_ns("sw_power_cap"),
        sw_thermal_ns=slowdown_ns("sw_therm_slowdown"),
        hw_thermal_ns=slowdown_ns("hw_therm_slowdown"),
        power_brake_ns=slowdown_ns("hw_power_brake"),
        sm_clock_mhz=_number(gpu, "clocks/sm_clock"),
        memory_clock_mhz=_number(gpu, "clocks/mem_clock"),
        power_watts=watts("average_power_draw", "power_draw", "instant_power_draw"),
        power_limit_watts=watts("current_power_limit", "enforced_power_limit"),
        set_power_limit_watts=watts("requested_power_limit", "power_limit"),
        default_power_limit_watts=watts("default_power_limit"),
        min_power_limit_watts=watts("min_power_limit"),
        max_power_limit_watts=watts("max_power_limit"),
        fabric_state=_number_for_text(gpu, "fabric/state", _FABRIC_STATES),
        fabric_status=_fabric_status(gpu),
        fabric_health=_number_for_text(gpu, "fabric/health/summary", _FABRIC_HEALTH),
        fabric_faults=_fabric_faults(gpu),
        used_bytes=_number(gpu, "fb_memory_usage/used", unit=_MIB),
        reserved_bytes=_number(gpu, "fb_memory_usage/reserved", unit=_MIB),
        gpu_percent=_number(gpu, "utilization/gpu_util"),
        memory_percent=_number(gpu, "utilization/memory_util"),
    )


def _fabric(gpu: Element) -> str | None:
    cluster, clique = _text(gpu, "fabric/clusterUuid"), _text(gpu, "fabric/cliqueId")
    return fabric_name(cluster, clique) if cluster and clique and _text(gpu, "fabric/state") == "Completed" else None


def _error(gpu: Element, failed: list[str]) -> str | None:
    if out_of_order := _OUT_OF_ORDER.search("".join(gpu.itertext())):
        return out_of_order[0]
    if "product_name" in failed or _VITAL_READINGS.issubset(failed):
        word = next(text for text in map(str.strip, gpu.itertext()) if _FAILED.fullmatch(text))
        return f"{word} in place of {len(failed)} of its readings"
    return None


def _gpu(gpu: Element) -> Gpu:
    total, free = _memory(gpu)
    mig_devices = tuple(
        MigDevice(None, *_memory(device), _number(device, "gpu_instance_id"))
        for device in gpu.iterfind("mig_devices/mig_device")
    )
    computing = (
        each
        for each in gpu.iterfind("processes/process_info")
        if "C" in each.findtext("type", "") and MPS_SERVER not in each.findtext("process_name", "")
    )
    pids = tuple(filter(None, (_number(process, "pid") for process in computing)))
    errors = set(filter(_FAILED.fullmatch, {(each.text or "").strip() for each in gpu.iter()}))
    failed = [each.tag for each in gpu.iter() if (each.text or "").strip() in errors]
    address = gpu.get("id") or _text(gpu, "pci/pci_bus_id")
    return Gpu(
        index=NO_NUMBER,
        uuid=_text(gpu, "uuid"),
        name=_text(gpu, "product_name"),
        serial=_text(gpu, "serial"),
        pci_address=pci_address(address) if address else None,
        minor=_number(gpu, "minor_number"),
        max_clock_mhz=_number(gpu, "max_clocks/sm_clock"),
        memory_bytes=total,
        free_bytes=free,
        compute_mode=_COMPUTE_MODES.get(_text(gpu, "compute_mode")),
        processes=None if gpu.find("processes") is None else pids,
        mig_devices=mig_devices if _text(gpu, "mig_mode/current_mig") == "Enabled" else None,
        nvlink_fabric=_fabric(gpu),
        readings=_readings(gpu),
        error=_error(gpu, failed),
        module=_number(gpu, "gpu_module_id", ".//module_id"),
        failed_readings=tuple(dict.fromkeys(tag.replace("_", " ") for tag in failed)),
    )


def _version(log: Element, *paths: str) -> str | None:
    """Return a version number, without the note of deprecation that follows it from driver 610 on."""
    number = re.match(r"[0-9]{1,9}(\.[0-9]{1,9})+", _text(log, *paths) or "")
    return number[0] if number else None


def parse_smi(log: Element) -> Machine:
    """Return the machine. Its GPUs have no numbers yet, since the log may list only some of them."""
    check_count(len(log.findall("gpu")), "GPUs")
    check_count(len(log.findall("gpu/mig_devices/mig_device")), "MIG devices")
    cuda = re.fullmatch(r"([0-9]+)\.([0-9]+)", _version(log, "cuda_umd_version", "cuda_version") or "")
    return Machine(
        gpus=tuple(map(_gpu, log.iterfind("gpu"))),
        attached_gpus=_number(log, "attached_gpus"),
        driver_version=_version(log, "kmd_version", "driver_version"),
        cuda_version=(int(cuda[1]), int(cuda[2])) if cuda else None,
    )
