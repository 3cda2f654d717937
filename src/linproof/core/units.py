"""Reading and writing quantities: CPU lists, sizes in bytes, times and rates."""

import re
from collections.abc import Iterable
from itertools import groupby

_MOST_CPUS = 1 << 16


def parse_cpus(text: str) -> tuple[int, ...]:
    """Parse Linux's form of a CPU list, such as `0-3,8`."""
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
    """Split CPU numbers into runs of consecutive numbers."""
    runs = groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0])
    return [[cpu for _, cpu in run] for _, run in runs]


def format_cpus(cpus: Iterable[int]) -> str:
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in cpu_runs(cpus))


def parse_bytes(text: str, bare_unit: str | None = None, *, all_binary: bool = False) -> float | None:
    """Return the bytes in a size such as `40GB`, `512 MiB` or `1,5G`, or None if the text is no size.

    GB is 10^9 bytes, while GiB and G are 2^30. With `all_binary` GB is 2^30 too, as schedulers and Linux mean it.
    A number without a unit is in `bare_unit` ("" for bytes, "k", "m" or "g"), and is no size if that is None.
    """
    match = re.fullmatch(r"([0-9]{1,15}(?:[.,][0-9]{1,9})?) *([kmgt]?)(i?b?)", text.strip().lower())
    if match is None or (unit := match[2] or ("" if match[3] else bare_unit)) is None:
        return None
    base = 1000.0 if match[3] == "b" and not all_binary else 1024.0
    return float(match[1].replace(",", ".")) * base ** " kmgt".index(unit or " ")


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


def format_value(value: float, unit: str) -> str:
    """Format a measured value with its unit."""
    if unit == "GFLOP/s":
        return format_rate(value)
    return f"{value:,.1f} {unit}" if value >= 10 else f"{value:.3g} {unit}"


def format_size(count: int) -> str:
    """Format the size of a message in binary units, as it is given."""
    power = min((count.bit_length() - 1) // 10, 4) if count else 0
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
