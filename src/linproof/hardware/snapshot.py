"""This node with all its readings, by a deadline. Each GPU is read by a thread of its own, so none hides another."""

import threading
from collections.abc import Collection
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from linproof.hardware import deadline, kernel_log, live
from linproof.hardware.deadline import WHOLE_DRIVER, Send
from linproof.hardware.machine import Gpu, Machine, Peer
from linproof.hardware.nvidia import nvml
from linproof.hardware.nvidia.readings import read_readings
from linproof.hardware.processes import allowed_cpus
from linproof.hardware.readings import KernelLog, PciDevice, Readings, System
from linproof.hardware.system import read_system
from linproof.hardware.topology import PciPlace, distance, link_domains


class Wanted(NamedTuple):
    seconds: float
    # By NVML's number. The others are not touched.
    only: Collection[int] | None = None
    # What was in the kernel's log at the last reading; None leaves the log unread.
    log: KernelLog | None = None
    peers: bool = False
    profile: bool = False


class _Denied(NamedTuple):
    gpu: int


class _Link(NamedTuple):
    gpus: tuple[int, int]
    nvlink: bool | None
    p2p: bool | None


def _read_gpu(index: int, wanted: Wanted, devices: dict[int, nvml.Device], send: Send) -> None:
    deadline.name_thread(wanted.seconds, index)
    device = nvml.open_gpu(index)
    if not device.handle:
        denied = device.code == nvml.NO_PERMISSION
        send(_Denied(index) if denied else Gpu(index, error=nvml.error_text(device.code)))
        return
    send(gpu := nvml.identify(index, device))
    send(replace(gpu, readings=read_readings(device, profile=wanted.profile), error=device.fatal))
    if not device.fatal:
        devices[index] = device


def _read_host(root: Path, wanted: Wanted, send: Send) -> None:
    # Reading a device's state through sysfs can hang as well.
    if wanted.log is not None and (log := kernel_log.read_live(root, wanted.log)):
        send(log)
    send(read_system(root))


def _probe(root: Path, wanted: Wanted, stuck: Collection[int], send: Send) -> None:
    devices: dict[int, nvml.Device] = {}
    threads = [threading.Thread(target=_read_host, args=(root, wanted, send))]
    threads[0].start()
    if error := nvml.start():
        send(nvml.Driver(error=error))
    else:
        indices = [index for index in range(nvml.gpu_count()) if wanted.only is None or index in wanted.only]
        send(nvml.versions()._replace(gpus=tuple(map(Gpu, indices))))
        for index in set(indices).difference(stuck):
            threads.append(threading.Thread(target=_read_gpu, args=(index, wanted, devices, send)))
            threads[-1].start()
    for thread in threads:
        thread.join()
    for one, other in combinations(sorted(devices) if wanted.peers else (), 2):
        pair = devices[one], devices[other]
        send(_Link((one, other), nvml.has_nvlink(*pair), nvml.has_p2p(*pair)))


def take_snapshot(root: Path, wanted: Wanted) -> Machine:
    stuck, machine = deadline.still_stuck(), live.read_host(root)

    def still_hangs(index: int) -> str:
        return f"An earlier probe, process {stuck[index]}, still hangs in the driver"

    if WHOLE_DRIVER in stuck:
        log = None if wanted.log is None else kernel_log.read_live(root, wanted.log)
        return replace(machine, stuck=still_hangs(WHOLE_DRIVER), kernel_log=log)

    answers = deadline.within(wanted.seconds, partial(_probe, root, wanted, stuck))
    silence = f"The driver gave no answer within {wanted.seconds:g} s" if answers.late else "The driver crashed"
    machine = replace(machine, system=answers.first(System), kernel_log=answers.first(KernelLog))
    if (driver := answers.first(nvml.Driver)) is None:
        return replace(machine, stuck=silence)

    denied = {each.gpu for each in answers.all(_Denied)}
    if denied and machine.system:
        machine = replace(machine, system=replace(machine.system, gpus_denied=True))
    latest = {gpu.index: gpu for gpu in (*driver.gpus, *answers.all(Gpu))}
    gpus = [
        gpu
        if gpu.readings or gpu.error
        else replace(gpu, error=still_hangs(index) if index in stuck else silence, stuck=True)
        for index, gpu in latest.items()
        if index not in denied
    ]
    if not answers.complete and not any(gpu.stuck for gpu in gpus):
        machine = replace(machine, stuck=silence)
    machine = live.with_driver(root, machine, driver._replace(gpus=tuple(gpus)))
    machine = replace(machine, gpus=tuple(_with_host_readings(root, machine, gpu) for gpu in machine.gpus))
    return _with_peers(machine, answers.all(_Link)) if wanted.peers else machine


def _with_host_readings(root: Path, machine: Machine, gpu: Gpu) -> Gpu:
    if gpu.readings is None:
        return gpu
    readings = _with_pci_errors(gpu.readings, machine.pci_path(gpu))
    # In a container the driver's process numbers are not ours.
    if gpu.cpus and gpu.processes is not None and not machine.in_container:
        remote = (pid for pid in gpu.processes if set(allowed_cpus(root, pid) or gpu.cpus).isdisjoint(gpu.cpus))
        readings = replace(readings, remote_processes=tuple(remote))
    return replace(gpu, readings=readings)


def _with_pci_errors(readings: Readings, path: list[PciDevice]) -> Readings:
    """The kernel counts errors at both ends of the GPU's link, and the driver only at the GPU's."""
    totals = {}
    for name in ("corrected", "nonfatal", "fatal"):
        counts = [getattr(device, f"{name}_errors") for device in path[-2:]]
        if counts.count(None) < len(counts):
            totals[f"pcie_{name}"] = max(sum(filter(None, counts)), getattr(readings, f"pcie_{name}") or 0)
    return replace(readings, **totals)


def _with_peers(machine: Machine, links: list[_Link]) -> Machine:
    known = {frozenset(link.gpus): link for link in links}
    count = max((gpu.index + 1 for gpu in machine.gpus), default=0)
    domains = link_domains(count, (link.gpus for link in links if link.nvlink))

    def peer(gpu: Gpu, other: Gpu) -> Peer:
        link = known.get(frozenset((gpu.index, other.index)))
        places = (PciPlace(each.bridges, each.numa) for each in (gpu, other))
        apart = distance(*places) if gpu.bridges and other.bridges else None
        return Peer(other.index, apart, link.nvlink if link else None, link.p2p if link else None)

    gpus = (
        replace(
            gpu,
            nvlink_domain=domains[gpu.index],
            peers=tuple(peer(gpu, other) for other in machine.gpus if other is not gpu),
        )
        for gpu in machine.gpus
    )
    return replace(machine, gpus=tuple(gpus))
