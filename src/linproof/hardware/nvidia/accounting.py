"""NVML's record of the processes that have used each GPU."""

from collections.abc import Collection
from typing import NamedTuple

import msgspec

from linproof.hardware import deadline
from linproof.hardware.machine import Gpu
from linproof.hardware.nvidia import nvml

# What NVML gives for a figure that it does not have.
_NOT_AVAILABLE = (2**32 - 1, 2**64 - 1)


class Process(msgspec.Struct, frozen=True):
    gpu: int
    uuid: str | None
    serial: str | None
    pid: int
    # Seconds since 1970.
    started: float
    # None while it runs.
    seconds: float | None
    gpu_percent: int | None
    memory_percent: int | None
    max_memory_bytes: int | None


class Account(NamedTuple):
    gpu: Gpu
    # None if the driver does not say, and `reason` then says why.
    enabled: bool | None
    reason: str = ""
    processes: tuple[Process, ...] = ()
    # Whether the driver's buffer is full, so that it drops the oldest processes.
    full: bool = False


def _account(index: int, device: nvml.Device) -> Account:
    gpu = nvml.identify(index, device) if device.handle else Gpu(index)
    enabled = device.get("AccountingMode") if device.handle else None
    pids = device.get("AccountingPids") if enabled else ()
    if enabled is None or pids is None:
        return Account(gpu, None, nvml.error_text(device.code))
    processes = []
    for pid in pids:
        if stats := device.accounting_stats(pid):
            figures = (stats.gpuUtilization, stats.memoryUtilization, stats.maxMemoryUsage)
            seconds = None if stats.isRunning else stats.time / 1e3
            known = (None if figure in _NOT_AVAILABLE else figure for figure in figures)
            processes.append(Process(index, gpu.uuid, gpu.serial, pid, stats.startTime / 1e6, seconds, *known))
    return Account(gpu, bool(enabled), "", tuple(processes), len(pids) == device.get("AccountingBufferSize"))


def read_accounts(gpus: Collection[Gpu], seconds: float) -> list[Account]:
    def send_accounts(send: deadline.Send) -> None:
        if nvml.start() is None:
            for index in (gpu.index for gpu in gpus if not gpu.error):
                deadline.name_thread(seconds, index)
                send(_account(index, nvml.open_gpu(index)))

    answers = deadline.within(seconds, send_accounts)
    found = {account.gpu.index: account for account in answers.all(Account)}
    return [found.get(gpu.index, Account(gpu, None, gpu.error or "No answer")) for gpu in gpus]
