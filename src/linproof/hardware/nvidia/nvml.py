"""Calls to NVML, and the identity of each GPU. They make no CUDA context, and change no setting."""

import ctypes
from functools import cache
from itertools import combinations
from typing import Any
from uuid import UUID

import pynvml
from msgspec.structs import replace

from linproof.hardware.machine import ComputeMode, Driver, Gpu, MigDevice, link_domains, pci_address

_FATAL = (
    pynvml.NVML_ERROR_INSUFFICIENT_POWER,
    pynvml.NVML_ERROR_IRQ_ISSUE,
    pynvml.NVML_ERROR_GPU_IS_LOST,
    pynvml.NVML_ERROR_RESET_REQUIRED,
)
# pynvml's own constant is a tuple, because of a stray comma.
_P2P_READ = 0
# The most events to take in one call. An aborted job can cause thousands, and the rest wait in the driver.
_MOST_EVENTS = 1000
# The member of a field's value for each of NVML's types.
_FIELD_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
_COMPUTE_MODES: dict[int, ComputeMode] = {
    pynvml.NVML_COMPUTEMODE_DEFAULT: "default",
    pynvml.NVML_COMPUTEMODE_PROHIBITED: "prohibited",
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: "exclusive",
}


def error_text(code: int) -> str:
    return str(pynvml.NVMLError(code))


def structure(name: str) -> Any:
    """Return an empty NVML structure for a call to fill."""
    return getattr(pynvml, f"c_nvml{name}_t")()


class Caller:
    """Calls NVML. A call that fails, as many do on GeForce, vGPU and MIG, returns None and leaves its error code."""

    def __init__(self) -> None:
        # The status of the latest call.
        self.code = 0
        # The text of any error so far that means that the GPU is out of order.
        self.fatal: str | None = None

    def call(self, function: str, *arguments: object) -> Any:
        """Call the function whose name is `nvml` and then `function`. Return True if it succeeds without a value."""
        try:
            answer = getattr(pynvml, f"nvml{function}")(*arguments)
        except pynvml.NVMLError as error:
            self._record_error(error.value)
            return None
        self.code = 0
        return True if answer is None else answer

    def _record_error(self, code: int) -> None:
        self.code = code
        if code in _FATAL:
            self.fatal = error_text(code)


class Device(Caller):
    def __init__(self, handle: Any) -> None:
        super().__init__()
        self.handle = handle

    def get(self, what: str, *arguments: object) -> Any:
        return self.call(f"DeviceGet{what}", self.handle, *arguments)

    def accounting_stats(self, pid: int) -> Any:
        """Call the library directly, since pynvml raises TypeError if the process's memory use is unknown."""
        stats = structure("AccountingStats")
        function = pynvml._nvmlGetFunctionPointer("nvmlDeviceGetAccountingStats")
        return None if function(self.handle, ctypes.c_uint(pid), ctypes.byref(stats)) else stats

    def field(self, which: str | int, *scopes: int) -> int | None:
        """Read a field by its number, or its name without `NVML_FI_DEV_`. Return the sum over the scopes (links)."""
        number = which if isinstance(which, int) else getattr(pynvml, f"NVML_FI_DEV_{which}")
        values = []
        for field in self.get("FieldValues", [(number, scope) for scope in scopes or (0,)]) or ():
            if field.nvmlReturn:
                self._record_error(field.nvmlReturn)
            else:
                values.append(int(getattr(field.value, _FIELD_MEMBERS[field.valueType])))
        return sum(values) if values else None

    def processes(self) -> tuple[int, ...] | None:
        """Return the pids of the compute processes, including the clients of an MPS server."""
        # pynvml's calls without a version raise a different kind of error if the driver lacks them.
        direct, clients = (self.get(f"{kind}ComputeRunningProcesses_v3") for kind in ("", "MPS"))
        return None if direct is None else tuple(dict.fromkeys(each.pid for each in (*direct, *(clients or ()))))

    def xid_events(self) -> "XidEvents | None":
        """Start to record the GPU's Xids, or return None if the driver cannot. This needs no access to the log."""
        events, kind = self.call("EventSetCreate"), pynvml.nvmlEventTypeXidCriticalError
        is_recording = events and self.call("DeviceRegisterEvents", self.handle, kind, events)
        return XidEvents(events) if is_recording else None

    def fabric(self) -> Any:
        """Return the NVLink fabric's state, in the newest structure that the driver supports."""
        for version, call in (("_v3", "V"), ("_v2", "V"), ("", "")):
            fabric = structure(f"GpuFabricInfo{version}")
            if self.get(f"GpuFabricInfo{call}", ctypes.byref(fabric)) is not None:
                return fabric
        return None


class XidEvents(Caller):
    def __init__(self, events: Any) -> None:
        super().__init__()
        self._events = events

    def take(self) -> tuple[list[int], bool]:
        """Return the codes of the Xids since the last call, and whether the driver gave them without an error."""
        codes: list[int] = []
        while len(codes) < _MOST_EVENTS and (event := self.call("EventSetWait_v2", self._events, 1)) is not None:
            codes.append(event.eventData)
        return codes, self.code in (0, pynvml.NVML_ERROR_TIMEOUT)


@cache
def start() -> str | None:
    """Initialise NVML once. Return the error's text if that fails."""
    caller = Caller()
    return None if caller.call("Init") else error_text(caller.code)


def versions() -> Driver:
    cuda = Caller().call("SystemGetCudaDriverVersion")
    return Driver((), Caller().call("SystemGetDriverVersion"), cuda and (cuda // 1000, cuda % 1000 // 10))


def gpu_count() -> int:
    return int(Caller().call("DeviceGetCount") or 0)


def open_gpu(index: int) -> Device:
    """Open a GPU. If it is lost, or the job's cgroup denies it, it has no handle, and its `code` says why."""
    device = Device(None)
    device.handle = device.call("DeviceGetHandleByIndex", index)
    return device


def open_by_uuid(uuid: str) -> Device | None:
    handle = None if start() else Caller().call("DeviceGetHandleByUUID", uuid)
    return Device(handle) if handle else None


def read_driver() -> Driver:
    if error := start():
        return Driver(error=error)
    count = gpu_count()
    devices = {index: device for index in range(count) if (device := open_gpu(index)).handle}
    linked = ((one, other) for one, other in combinations(devices, 2) if has_nvlink(devices[one], devices[other]))
    domains = link_domains(count, linked)
    gpus = tuple(replace(identify(index, device), nvlink_domain=domains[index]) for index, device in devices.items())
    return versions()._replace(gpus=gpus)


def has_p2p(one: Device, other: Device, capability: int = _P2P_READ) -> bool | None:
    status = one.get("P2PStatus", other.handle, capability)
    return None if status is None else bool(status == pynvml.NVML_P2P_STATUS_OK)


def has_nvlink(one: Device, other: Device) -> bool | None:
    return has_p2p(one, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)


def _memory(device: Device) -> tuple[int | None, int | None]:
    memory = device.get("MemoryInfo")
    return (memory.total, memory.free) if memory else (None, None)


def fabric_name(cluster: str, clique: int | str) -> str | None:
    """Name the clique of GPUs that NVLink joins. A fabric that ends at the node has a cluster of zeros, and no name."""
    return f"{cluster}.{clique}" if cluster.strip("0-") else None


def _nvlink_fabric(device: Device) -> str | None:
    fabric = device.fabric()
    has_joined = fabric and fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and not fabric.status
    return fabric_name(str(UUID(bytes=bytes(fabric.clusterUuid))), fabric.cliqueId) if has_joined else None


def identify(index: int, device: Device) -> Gpu:
    total, free = _memory(device)
    pci = device.get("PciInfo")
    return Gpu(
        index=index,
        uuid=device.get("UUID"),
        name=device.get("Name"),
        serial=device.get("Serial"),
        pci_address=pci and pci_address(pci.busId),
        minor=device.get("MinorNumber"),
        compute_capability=device.get("CudaComputeCapability"),
        cuda_cores=device.get("NumGpuCores"),
        max_clock_mhz=device.get("MaxClockInfo", pynvml.NVML_CLOCK_SM),
        memory_bytes=total,
        free_bytes=free,
        compute_mode=_COMPUTE_MODES.get(device.get("ComputeMode")),
        processes=device.processes(),
        mig_devices=_mig_devices(device),
        nvlink_fabric=_nvlink_fabric(device),
    )


def _mig_devices(board: Device) -> tuple[MigDevice, ...] | None:
    modes = board.get("MigMode")
    if not modes or not modes[0]:
        return None
    handles = (board.get("MigDeviceHandleByIndex", slot) for slot in range(board.get("MaxMigDeviceCount") or 0))
    return tuple(
        MigDevice(
            device.get("UUID"),
            *_memory(device),
            instance=device.get("GpuInstanceId"),
            profile=(device.get("Name") or "").partition(" MIG ")[2] or None,
        )
        for device in map(Device, filter(None, handles))
    )


def energy_joules(uuid: str) -> float | None:
    """Return the energy that the board has used since the driver was loaded. GPUs before Volta do not count it."""
    device = open_by_uuid(uuid)
    millijoules = device and device.get("TotalEnergyConsumption")
    return millijoules / 1000 if millijoules else None
