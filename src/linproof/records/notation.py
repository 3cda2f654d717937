"""Small notations that several packages read and write: CPU lists, byte counts, times, commands."""

import re
import shlex
from collections.abc import Iterable, Sequence
from itertools import groupby

from linproof.records.machine import Gpu
from linproof.records.request import DEFAULT_MODULI, DEFAULT_TIMEOUT_SECONDS, Request

_MOST_CPUS = 1 << 16
_MOST_NAMED = 4


def parse_cpus(text: str) -> tuple[int, ...]:
    """Linux's list form, `0-3,8`."""
    cpus: list[int] = []
    for part in filter(None, text.strip().split(",")):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < _MOST_CPUS:
            raise ValueError(f"{part!r} is not a CPU number or a range such as 0-11")
        cpus += range(int(match[1]), int(match[2] or match[1]) + 1)
        if len(cpus) > _MOST_CPUS:
            raise ValueError(f"a list of CPUs has over {_MOST_CPUS:,}, the limit")
    return tuple(sorted(set(cpus)))


def cpu_runs(cpus: Iterable[int]) -> list[list[int]]:
    runs = groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0])
    return [[cpu for _, cpu in run] for _, run in runs]


def format_cpus(cpus: Iterable[int]) -> str:
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in cpu_runs(cpus))


def format_bytes(count: float) -> str:
    for unit, size in (("PB", 1e15), ("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count / 1e3:.1f} kB"


def format_seconds(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.2f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def format_rate(gflops: float) -> str:
    if gflops >= 1e6:
        return f"{gflops / 1e6:.2f} PFLOP/s"
    return f"{gflops / 1e3:.2f} TFLOP/s" if gflops >= 1e3 else f"{gflops:.4g} GFLOP/s"


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def name_hosts(hosts: tuple[str, ...] | list[str], separator: str = ", ") -> str:
    more = len(hosts) - _MOST_NAMED
    return separator.join(hosts[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def name_subjects(subjects: Sequence[str]) -> str:
    """The first few GPUs or nodes. Only one alone keeps the serial and addresses that `describe_gpu` gives it."""
    return name_hosts([each.partition(" (")[0] if subjects[1:] else each for each in subjects], "; ")


def emulation_notice(moduli: int) -> str:
    return f"FP64 is emulated in INT8, with {moduli} moduli: this is not a TOP500 figure."


def describe_gpu(host: str, gpu: Gpu) -> str:
    """A board that only a log or the bus shows has no number."""
    identity = ", ".join(filter(None, (gpu.serial and f"serial {gpu.serial}", gpu.uuid, gpu.pci_address)))
    return f"{host}, GPU" + (f" {gpu.index}" if gpu.index >= 0 else "") + (f" ({identity})" if identity else "")


def shown_command(words: Sequence[str]) -> str:
    """A user's command as a shell line, with its credentials masked."""
    # Here, so that `bind` loads it only when it has something to say.
    from linproof.records.credentials import masked_command

    return shlex.join(masked_command(words))


def run_arguments(request: Request) -> list[str]:
    """The arguments of `linproof run` that make this request."""
    affinity, share = request.affinity, request.memory_share

    def per_rank(entries: Iterable[object] | None) -> str | None:
        return None if entries is None else ":".join(map(str, entries))

    options = {
        "--size": request.n if share is None else "max" if share == 1 else f"{100 * share:g}%",
        "--nb": request.nb,
        "--grid": request.grid and "{}x{}".format(*request.grid),
        "--ranks": request.ranks,
        "--device": None if request.device == "auto" else request.device,
        "--math": "emulated" if request.moduli else None,
        "--moduli": None if request.moduli in (0, DEFAULT_MODULI) else request.moduli,
        "--gpu-memory": request.gpu_memory and f"{request.gpu_memory / 1e9:.12g}GB",
        "--ranks-per-gpu": None if request.ranks_per_gpu == 1 else request.ranks_per_gpu,
        "--transport": request.transport,
        "--gpu-affinity": per_rank(affinity.gpus),
        "--cpu-affinity": per_rank(affinity.cpus and map(format_cpus, affinity.cpus)),
        "--mem-affinity": per_rank(affinity.numas),
        "--ucx-affinity": per_rank(affinity.nics),
        "--hostfile": request.hostfile,
        "--timeout": None if request.timeout == DEFAULT_TIMEOUT_SECONDS else f"{request.timeout:g}",
    }
    path = request.dat_path
    arguments = [f"./{path}" if path.startswith("-") else path] if path else []
    arguments += [word for flag, value in options.items() if value is not None for word in (flag, str(value))]
    return [*arguments, *(flag for flag, is_set in (("--hybrid", request.hybrid), ("--here", request.here)) if is_set)]


def run_command(request: Request) -> str:
    return shlex.join([*request.program, *run_arguments(request)])
