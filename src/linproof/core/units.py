"""Small notations that several packages read and write: CPU lists, byte counts, times, commands."""

import re
from collections.abc import Iterable
from itertools import groupby

_MOST_CPUS = 1 << 16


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
