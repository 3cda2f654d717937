"""Read the GPUs through NVML: once for a snapshot, or again and again for a burn. Any of these calls may hang."""

import threading
from collections.abc import Callable, Collection, Iterator
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import pynvml
from msgspec.structs import replace

from linproof.hardware.deadline import Send, name_thread
from linproof.hardware.machine import Driver, Gpu
from linproof.hardware.nvidia import nvml
from linproof.hardware.nvidia.readings import read_readings, read_sensors
from linproof.hardware.nvidia.software import without_mps_server
from linproof.hardware.readings import Readings


class Denied(NamedTuple):
    """This process may not open the GPU."""

    gpu: int


class Link(NamedTuple):
    gpus: tuple[int, int]
    nvlink: bool | None
    p2p: bool | None


def send_gpus(
    send: Send, seconds: float, only: Collection[int] | None, stuck: Collection[int], *, peers: bool, profile: bool
) -> None:
    """Send a `Driver`, then each `Gpu` first without and then with its readings, and with `peers` each `Link`.

    Each GPU has its own thread, so that one that hangs hides no other. The `stuck` ones are not opened.
    """
    if error := nvml.start():
        send(Driver(error=error))
        return
    indices = [index for index in range(nvml.gpu_count()) if only is None or index in only]
    send(nvml.versions()._replace(gpus=tuple(map(Gpu, indices))))
    working: dict[int, nvml.Device] = {}

    def read(index: int) -> None:
        name_thread(seconds, index)
        if not (device := nvml.open_gpu(index)).handle:
            is_denied = device.code == pynvml.NVML_ERROR_NO_PERMISSION
            send(Denied(index) if is_denied else Gpu(index, error=nvml.error_text(device.code)))
            return
        send(gpu := nvml.identify(index, device))
        send(replace(gpu, readings=read_readings(device, profile=profile), error=device.fatal))
        if not device.fatal:
            working[index] = device

    threads = [threading.Thread(target=read, args=(index,)) for index in indices if index not in stuck]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for one, other in combinations(sorted(working) if peers else (), 2):
        pair = working[one], working[other]
        send(Link((one, other), nvml.has_nvlink(*pair), nvml.has_p2p(*pair)))


def sample_gpu(
    root: Path, index: int, on_xids: Callable[[list[int]], None] | None
) -> Iterator[tuple[Readings, int | None, bool | None]]:
    """Yield a GPU's sensors, its number of compute processes, and whether its Xid events were watched, without end.

    `on_xids` gets the codes of new Xids before each sample, which may hang after one. NVML must have been started.
    """
    device = nvml.open_gpu(index)
    events = device.xid_events() if device.handle and on_xids else None
    while device.handle:
        codes, were_watched = events.take() if events else ([], None)
        if codes and on_xids:
            on_xids(codes)
        readings, pids = read_sensors(device), device.processes()
        yield readings, None if pids is None else len(without_mps_server(root, pids)), were_watched
