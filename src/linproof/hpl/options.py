"""From the options as people type them to a request."""

import os
import re
from collections.abc import Callable
from typing import Any, TypeVar, get_args

from msgspec.structs import replace

from linproof.backends.comm.base import Transport
from linproof.core.errors import bad_usage
from linproof.core.units import parse_cpus
from linproof.hpl.dat.reader import LARGEST_VALUE, read_dat
from linproof.hpl.request import (
    DEFAULT_MODULI,
    DEFAULT_TIMEOUT_SECONDS,
    LEAST_MODULI,
    MOST_MODULI,
    MOST_RANKS_A_GPU,
    Hybrid,
    Request,
)
from linproof.launch.affinity import Affinity
from linproof.launch.resources import DeviceChoice

T = TypeVar("T")
MOST_RANKS = 1 << 16
_NUMBER = r"([0-9]{1,15}(?:\.[0-9]{1,9})?)"


def _whole(flag: str, value: int | str | None, least: int, most: int = LARGEST_VALUE) -> int | None:
    if value is None:
        return None
    if re.fullmatch(r"[0-9]{1,12}", str(value)) and least <= int(value) <= most:
        return int(value)
    raise bad_usage(flag, f"{str(value)[:40]!r} is not a whole number from {least} to {most}.", "Write plain digits.")


def _size(value: int | str | None) -> tuple[int | None, float | None]:
    """N, or the share of memory."""
    text = str(value).strip().lower()
    if value is None or re.fullmatch(r"[0-9]+", text):
        return _whole("--size", None if value is None else text, 0), None
    if text == "max":
        return None, 1.0
    if (match := re.fullmatch(_NUMBER + "%", text)) and 0 < float(match[1]) <= 100:
        return None, float(match[1]) / 100
    raise bad_usage("--size", f"{text[:40]!r} is not a size.", "Give N in plain digits, a share such as 80%, or max.")


def _grid(value: str | tuple[int, int] | None) -> tuple[int, int] | None:
    if value is None:
        return None
    text = value if isinstance(value, str) else "x".join(map(str, value))
    match = re.fullmatch(r"([1-9][0-9]{0,5}) ?[xX\u00d7] ?([1-9][0-9]{0,5})", text.strip())
    if not match:
        raise bad_usage("--grid", f"{text[:40]!r} is not a grid.", "Write PxQ, such as 2x4.")
    return int(match[1]), int(match[2])


def _bytes(value: int | str | None) -> int | None:
    """GB is 10^9 bytes. GiB, and a bare G as Slurm and Docker mean it, are 2^30."""
    if value is None or (isinstance(value, int) and value > 0):
        return value
    match = re.fullmatch(_NUMBER + r" ?([mgt])(b|ib|)", str(value).strip().lower())
    if not match or not float(match[1]):
        raise bad_usage("--gpu-memory", f"{str(value)[:40]!r} is not an amount of memory.", "Write 40GB or 512MiB.")
    return max(int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** ("mgt".index(match[2]) + 2)), 1)


def seconds_of(flag: str, value: float | str) -> float:
    match = re.fullmatch(_NUMBER + r" ?([smh]?)", str(value).strip())
    if not match or float(match[1]) == 0:
        raise bad_usage(flag, f"{str(value)[:40]!r} is not a length of time.", "Write 90s, 10m or 2h.")
    return float(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1)


def choice(flag: str, value: str | None, choices: tuple[str, ...]) -> Any:
    if value is not None and value not in choices:
        raise bad_usage(flag, f"{value[:40]!r} is not one of its values.", f"Write {' or '.join(choices)}.")
    return value


def _moduli(math: str, moduli: int | None) -> int:
    if choice("--math", math, ("fp64", "emulated")) == "emulated":
        return _whole("--moduli", moduli, LEAST_MODULI, MOST_MODULI) or DEFAULT_MODULI
    if moduli is not None:
        raise bad_usage("--moduli", "It sets the accuracy of an emulated run.", "Add --math emulated, or leave it out.")
    return 0


def _cpu_share(variable: str) -> float | None:
    """The variable gives the GPU's."""
    if not (text := os.environ.get(variable, "").strip()):
        return None
    if not re.fullmatch(r"0*(\.[0-9]+|0\.?|1(\.0*)?)", text):
        raise bad_usage(variable, f"{text[:40]!r} is not a fraction from 0 to 1.", "Write the GPU's share: 0.85.")
    return round(1 - float(text), 9)


def _hybrid() -> Hybrid:
    cores = _whole("CPU_CORES_PER_GPU", os.environ.get("CPU_CORES_PER_GPU", "").strip() or None, 1)
    return Hybrid(_cpu_share("CUDA_DGEMM_SPLIT"), _cpu_share("CUDA_DTRSM_SPLIT"), cores)


def _per_rank(
    flag: str, value: str | None, entry: str, parse: Callable[[str], T], example: str
) -> tuple[T, ...] | None:
    if value is None:
        return None
    try:
        if all(re.fullmatch(entry, each) for each in value.split(":")):
            return tuple(map(parse, value.split(":")))
    except ValueError:
        pass
    raise bad_usage(flag, f"{value[:60]!r} cannot be read.", f"Give an entry for each rank of a node: {example}.")


def make_affinity(gpu: str | None, cpu: str | None, mem: str | None, ucx: str | None) -> Affinity:
    return Affinity(
        gpus=_per_rank("--gpu-affinity", gpu, r"[0-9]{1,4}", int, "0:1:2:3"),
        cpus=_per_rank("--cpu-affinity", cpu, r"[0-9][0-9,-]*", parse_cpus, "0-11:12-23"),
        numas=_per_rank("--mem-affinity", mem, r"[0-9]{1,4}", int, "0:0:1:1"),
        nics=_per_rank("--ucx-affinity", ucx, r"[A-Za-z][\w.-]*", str, "mlx5_0:mlx5_1"),
    )


def make_request(
    dat: str | os.PathLike[str] | None = None,
    *,
    size: int | str | None = None,
    nb: int | None = None,
    grid: str | tuple[int, int] | None = None,
    ranks: int | None = None,
    device: str = "auto",
    math: str = "fp64",
    moduli: int | None = None,
    hybrid: bool = False,
    gpu_memory: int | str | None = None,
    ranks_per_gpu: int = 1,
    transport: str | None = None,
    hostfile: str | os.PathLike[str] | None = None,
    here: bool = False,
    timeout: float | str = DEFAULT_TIMEOUT_SECONDS,
    gpu_affinity: str | None = None,
    cpu_affinity: str | None = None,
    mem_affinity: str | None = None,
    ucx_affinity: str | None = None,
) -> Request:
    """The HPL.dat is not read yet: under a launcher only rank 0 need have it."""
    if here and hostfile is not None:
        raise bad_usage("--here", "It keeps to this node, and --hostfile names others.", "Give one of them.")
    n, memory_share = _size(size)
    return Request(
        dat_path=None if dat is None else os.fspath(dat),
        n=n,
        memory_share=memory_share,
        nb=_whole("--nb", nb, 1),
        grid=_grid(grid),
        ranks=_whole("--ranks", ranks, 1, MOST_RANKS),
        device=choice("--device", device, get_args(DeviceChoice)),
        moduli=_moduli(math, moduli),
        hybrid=_hybrid() if hybrid else None,
        gpu_memory=_bytes(gpu_memory),
        ranks_per_gpu=_whole("--ranks-per-gpu", ranks_per_gpu, 1, MOST_RANKS_A_GPU) or 1,
        transport=choice("--transport", transport, get_args(Transport)),
        affinity=make_affinity(gpu_affinity, cpu_affinity, mem_affinity, ucx_affinity),
        hostfile=None if hostfile is None else os.fspath(hostfile),
        here=here,
        timeout=seconds_of("--timeout", timeout),
    )


def with_dat(request: Request) -> Request:
    if request.dat_path is None or request.dat is not None:
        return request
    return replace(request, dat=read_dat(request.dat_path))
