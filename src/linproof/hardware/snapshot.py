"""Read this node with all its readings, in a probe with a deadline."""

import threading
import time
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from linproof.hardware import deadline, live
from linproof.hardware.deadline import WHOLE_DRIVER, Send
from linproof.hardware.kernel import log as kernel_log
from linproof.hardware.kernel.records import KernelLog
from linproof.hardware.machine import Driver, Gpu, Machine, Peer, distance, link_domains
from linproof.hardware.nvidia.probe import Denied, Link, send_gpus
from linproof.hardware.platform import read_bmc_firmware, read_platform
from linproof.hardware.processes import allowed_cpus
from linproof.hardware.readings import Platform, System

_BMC_SECONDS = 2


class SnapshotOptions(NamedTuple):
    seconds: float
    # The driver's numbers of the GPUs to read. The others are not opened.
    only: Collection[int] | None = None
    # The last reading of the kernel's log, from which to continue. With None the log is not read.
    log: KernelLog | None = None
    peers: bool = False
    profile: bool = False


def _probe(root: Path, wanted: SnapshotOptions, stuck: Collection[int], send: Send) -> None:
    def read_host() -> None:
        # The log goes first, since reading a device's state through sysfs can hang too.
        if wanted.log is not None and (log := kernel_log.read_live(root, wanted.log)):
            send(log)
        send(live.read_system(root))
        # A check of a job's GPUs has no use for the platform, and the monitor should not keep the BMC busy.
        if wanted.only is None:
            platform = read_platform(root)
            bmc = None if wanted.profile else read_bmc_firmware(root, min(_BMC_SECONDS, wanted.seconds / 4))
            send(replace(platform, bmc_firmware=bmc))

    thread = threading.Thread(target=read_host)
    thread.start()
    send_gpus(send, wanted.seconds, wanted.only, stuck, peers=wanted.peers, profile=wanted.profile)
    thread.join()


def take_snapshot(root: Path, wanted: SnapshotOptions) -> Machine:
    end = time.monotonic() + wanted.seconds
    stuck, machine = deadline.still_stuck(), live.read_host(root)

    def still_hangs(index: int) -> str:
        return f"An earlier probe, process {stuck[index]}, still hangs in the driver"

    if WHOLE_DRIVER in stuck:
        log = None if wanted.log is None else kernel_log.read_live(root, wanted.log)
        return replace(machine, stuck=still_hangs(WHOLE_DRIVER), kernel_log=log)

    answers = deadline.within(wanted.seconds, partial(_probe, root, wanted, stuck))
    no_answer = f"The driver gave no answer within {wanted.seconds:g} s" if answers.late else "The driver crashed"
    machine = replace(machine, system=answers.first(System), kernel_log=answers.first(KernelLog))
    machine = replace(machine, platform=answers.first(Platform))
    if (driver := answers.first(Driver)) is None:
        return replace(machine, stuck=no_answer)

    denied = {each.gpu for each in answers.all(Denied)}
    if denied and machine.system:
        machine = replace(machine, system=replace(machine.system, gpus_denied=True))
    latest = {gpu.index: gpu for gpu in (*driver.gpus, *answers.all(Gpu))}
    gpus = [
        gpu
        if gpu.readings or gpu.error
        else replace(gpu, error=still_hangs(index) if index in stuck else no_answer, stuck=True)
        for index, gpu in latest.items()
        if index not in denied
    ]
    if not answers.complete and not any(gpu.stuck for gpu in gpus):
        machine = replace(machine, stuck=no_answer)
    machine = live.with_driver(root, machine, driver._replace(gpus=tuple(gpus)))
    machine = replace(machine, gpus=tuple(_with_host_readings(root, machine, gpu) for gpu in machine.gpus))
    if machine.system and any(gpu.nvlink_fabric for gpu in machine.gpus):
        # No other node needs this reader, and a check starts faster without it.
        from linproof.hardware.nvidia.imex import read_imex

        # The domain belongs to the whole node, and a container's IMEX is not the host's.
        has_domain = wanted.only is None and not machine.in_container
        imex = read_imex(root, end - time.monotonic() if has_domain else None)
        machine = replace(machine, system=replace(machine.system, imex=imex))
    return _with_peers(machine, answers.all(Link)) if wanted.peers else machine


def _with_host_readings(root: Path, machine: Machine, gpu: Gpu) -> Gpu:
    if gpu.readings is None:
        return gpu
    # The kernel counts the errors at both ends of the link, and the driver only those at the GPU's end.
    readings, ends = gpu.readings, machine.pci_path(gpu)[-2:]
    for name in ("corrected", "nonfatal", "fatal"):
        if counts := [count for end in ends if (count := getattr(end, f"{name}_errors")) is not None]:
            total = max(sum(counts), getattr(readings, f"pcie_{name}") or 0)
            readings = replace(readings, **{f"pcie_{name}": total})
    # In a container the driver gives the host's pids, which mean nothing here.
    if gpu.cpus and gpu.processes is not None and not machine.in_container:
        remote = (pid for pid in gpu.processes if set(allowed_cpus(root, pid) or gpu.cpus).isdisjoint(gpu.cpus))
        readings = replace(readings, remote_processes=tuple(remote))
    return replace(gpu, readings=readings)


def _with_peers(machine: Machine, links: list[Link]) -> Machine:
    known = {frozenset(link.gpus): (link.nvlink, link.p2p) for link in links}
    count = max((gpu.index + 1 for gpu in machine.gpus), default=0)
    domains = link_domains(count, (link.gpus for link in links if link.nvlink))

    def peer(gpu: Gpu, other: Gpu) -> Peer:
        apart = distance(gpu, other) if gpu.bridges and other.bridges else None
        return Peer(other.index, apart, *known.get(frozenset((gpu.index, other.index)), (None, None)))

    gpus = (
        replace(
            gpu,
            nvlink_domain=domains[gpu.index],
            peers=tuple(peer(gpu, other) for other in machine.gpus if other is not gpu),
        )
        for gpu in machine.gpus
    )
    return replace(machine, gpus=tuple(gpus))
