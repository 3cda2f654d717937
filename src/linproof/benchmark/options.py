"""The options of `linproof bench`."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Self

from linproof.backends.comm.collective import ELEMENT_BYTES, OPERATIONS
from linproof.core.errors import bad_usage
from linproof.core.options import JsonFile, Option, Options, bad_value, names_from, seconds, whole_number
from linproof.core.units import parse_bytes
from linproof.hardware.precision import PRECISIONS, Precision
from linproof.health.options import PolicyFile
from linproof.hpl.options import MOST_RANKS
from linproof.launch.affinity import Affinity
from linproof.launch.options import (
    DEVICE,
    WHERE,
    CpuAffinity,
    GpuAffinity,
    Here,
    Hostfile,
    Hosts,
    MemAffinity,
    RanksPerGpu,
    UcxAffinity,
)
from linproof.launch.resources import DeviceChoice
from linproof.workloads.registry import BENCHMARKS

_MOST_BYTES = 1 << 40


def _byte_range(flag: str, value: object) -> tuple[int, int]:
    words = value if isinstance(value, Iterable) and not isinstance(value, str | bytes) else str(value).split(":")
    sizes = [None if "," in str(word) else parse_bytes(str(word), "") for word in words]
    if not (1 <= len(sizes) <= 2 and all(size and ELEMENT_BYTES <= size <= _MOST_BYTES for size in sizes)):
        raise bad_value(flag, value, "a size or a range of sizes", "Write 1GiB or 8:8GiB, from 4 bytes to 1 TiB.")
    least, most = int(sizes[0] or 0), int(sizes[-1] or 0)
    if least > most:
        raise bad_value(flag, value, "a rising range", "Write the smaller size first: 8:8GiB.")
    return least, most


class BenchOptions(Options, frozen=True, kw_only=True):
    workloads: Annotated[
        tuple[str, ...],
        Option(
            f"Any of {', '.join(BENCHMARKS)}. Default: all that apply.",
            "[WORKLOAD...]",
            lambda flag, value: names_from(BENCHMARKS, "a workload")("WORKLOAD", value) if value else (),
            is_argument=True,
        ),
    ] = ()
    precision: Annotated[
        tuple[Precision, ...] | None,
        Option(
            f"The precisions for gemm: {','.join(PRECISIONS)}. Default: all that the hardware has.",
            "LIST",
            names_from(PRECISIONS, "a precision"),
            ",".join,
        ),
    ] = None
    duration: Annotated[float, Option("The time of each precision. Default: 2s.", "TIME", seconds(3600))] = 2.0
    bytes: Annotated[
        tuple[int, int] | None,
        Option(
            "The sizes of the collectives, which double. Default: 8:8GiB on GPUs, 8:16MiB on CPUs.",
            "LEAST:MOST",
            _byte_range,
            lambda sizes: "{}:{}".format(*sizes),
        ),
    ] = None
    seed: Annotated[
        int | None, Option("Use the data of an earlier run. Default: new data.", "NUMBER", whole_number(0))
    ] = None
    policy: PolicyFile = None
    json: JsonFile = None
    ranks: Annotated[
        int | None,
        Option(
            "The ranks of the collectives. Default: one for each GPU or NUMA node, and at least two on CPUs.",
            "COUNT",
            whole_number(1, MOST_RANKS),
            group=WHERE,
        ),
    ] = None
    device: Annotated[DeviceChoice, DEVICE] = "auto"
    ranks_per_gpu: RanksPerGpu = 1
    hosts: Hosts = None
    hostfile: Hostfile = None
    here: Here = False
    timeout: Annotated[
        float, Option("A test that is silent for this long has hung. Default: 2m.", "TIME", seconds(86400), group=WHERE)
    ] = 120.0
    gpu_affinity: GpuAffinity = None
    cpu_affinity: CpuAffinity = None
    mem_affinity: MemAffinity = None
    ucx_affinity: UcxAffinity = None

    def completed(self, given: Mapping[str, object]) -> Self:
        for name, users in (("precision", ("gemm",)), ("duration", ("gemm",)), ("bytes", OPERATIONS)):
            if name in given and self.workloads and set(users).isdisjoint(self.workloads):
                raise bad_usage(f"--{name}", f"It applies only to {', '.join(users)}.", "Name one, or leave it out.")
        return self

    @property
    def affinity(self) -> Affinity:
        return Affinity(self.gpu_affinity, self.cpu_affinity, self.mem_affinity, self.ucx_affinity)
