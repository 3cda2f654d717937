"""A site's policy: the hardware, settings and limits that it expects. What it leaves out has a default."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from linproof.core.finding import Severity
from linproof.hardware.configuration import GROUPS
from linproof.hardware.machine import ComputeMode, Gpu
from linproof.hardware.options import LONGEST_TIMEOUT_SECONDS

DEFAULT_TIMEOUT_SECONDS = 30.0
Count = Annotated[int, msgspec.Meta(ge=0, le=1_000_000)]
Megahertz = Annotated[int, msgspec.Meta(ge=1, le=100_000)]
Text = Annotated[str, msgspec.Meta(min_length=1)]
Amount = Annotated[float, msgspec.Meta(gt=0, le=1e12)]


class Floor(msgspec.Struct, frozen=True):
    """A measurement below `warn` is a warning, and one below `fail` a failure."""

    warn: Amount | None = None
    fail: Amount | None = None

    def missed_by(self, value: float) -> tuple[Severity, float] | None:
        """Return the severity and the limit that the value is below, or None if it reaches the floor."""
        if self.fail and value < self.fail:
            return "fail", self.fail
        return ("warn", self.warn) if self.warn and value < self.warn else None

    def words(self, shown: Callable[[float], str]) -> str:
        """Describe the floor for the table of requirements."""
        return f"at least {shown(self.fail)}" if self.fail else f"measured; warns below {shown(self.warn or 0)}"


def stated(floor: Floor | None) -> Floor | None:
    """Return the floor, or None if it has no limit, like `{}` in a policy."""
    return None if floor == Floor() else floor


def highest_floor(*floors: Floor | None) -> Floor | None:
    given = [floor for floor in floors if floor]
    warn, fail = (max(filter(None, (getattr(floor, key) for floor in given)), default=None) for key in ("warn", "fail"))
    return Floor(warn, fail) if given else None


def over_default(own: Floor | None, default: Floor | None) -> Floor | None:
    """Return the site's floor, or else the default. One that only warns keeps the default's `fail` if that is lower."""
    if own is None or own == Floor():
        return default
    keeps = own.fail is None and default and default.fail and default.fail <= (own.warn or 0)
    return Floor(own.warn, default.fail) if keeps and default else own


class GpuPolicy(msgspec.Struct, frozen=True):
    ecc: bool | None = None
    persistence: bool | None = None
    accounting: bool | None = None
    mig: bool | None = None
    compute_mode: ComputeMode | None = None
    power_limit_watts: Amount | None = None
    clock_mhz: Megahertz | None = None
    memory_clock_mhz: Megahertz | None = None
    vbios: str | None = None
    pcie_width: Literal[1, 2, 4, 8, 16] | None = None
    pcie_generation: Literal[1, 2, 3, 4, 5, 6] | None = None
    nvlinks: Count | None = None
    warn_temperature: Amount | None = None
    corrected_errors_a_minute: Amount | None = None
    # Bandwidths are in GB/s.
    host_bandwidth: Floor | None = None
    peer_bandwidth: Floor | None = None
    memory_bandwidth: Floor | None = None
    linpack_gflops: Floor | None = None
    gemm_fp64_gflops: Floor | None = None
    gemm_fp32_gflops: Floor | None = None
    gemm_tf32_gflops: Floor | None = None
    gemm_fp16_gflops: Floor | None = None
    gemm_bf16_gflops: Floor | None = None
    gemm_fp8_gflops: Floor | None = None
    gemm_int8_gflops: Floor | None = None


class NodePolicy(msgspec.Struct, frozen=True):
    gpus: Count | None = None
    gpu_model: str | None = None
    driver: str | None = None
    forbidden_modules: tuple[str, ...] | None = None
    gpudirect_rdma: bool | None = None
    rdma_ports: tuple[str, ...] | None = None
    rdma_gigabits: Amount | None = None
    # Bus bandwidths within the node.
    all_reduce_bandwidth: Floor | None = None
    all_gather_bandwidth: Floor | None = None
    reduce_scatter_bandwidth: Floor | None = None
    all_to_all_bandwidth: Floor | None = None
    # The rate of all the node's GPUs together, and the GB/s through each port.
    linpack_gflops: Floor | None = None
    link_bandwidth: Floor | None = None
    hours_under_load: Annotated[float, msgspec.Meta(gt=0, le=90 * 24)] | None = None
    harmless_xids: tuple[Count, ...] | None = None
    skip: tuple[str, ...] | None = None
    timeout_seconds: Annotated[float, msgspec.Meta(gt=0, le=LONGEST_TIMEOUT_SECONDS)] | None = None
    # Versions, each whole or its first parts.
    bios: Text | None = None
    bmc: Text | None = None
    microcode: Text | None = None
    ofed: Text | None = None
    kernel: Text | None = None
    # Each adapter must have one of these versions.
    nic_firmware: tuple[Text, ...] | None = None
    # Options that must be on the kernel's command line.
    kernel_options: tuple[Text, ...] | None = None
    cpu_model: Text | None = None
    governor: Text | None = None
    # The least memory, as the kernel counts it.
    memory_gib: Amount | None = None


def _expanded(names: Iterable[str] | None) -> dict[str, None]:
    return dict.fromkeys(name for each in names or () for name in GROUPS.get(each, (each,)))


class ClusterPolicy(msgspec.Struct, frozen=True):
    nodes: Annotated[int, msgspec.Meta(ge=1, le=1_000_000)] | None = None
    linpack_gflops: Floor | None = None
    # A unit that is this far below the median of its peers fails.
    slow_percent: Annotated[float, msgspec.Meta(gt=0, lt=100)] | None = None
    # Bus bandwidths over all nodes.
    all_reduce_bandwidth: Floor | None = None
    all_gather_bandwidth: Floor | None = None
    reduce_scatter_bandwidth: Floor | None = None
    all_to_all_bandwidth: Floor | None = None
    # The settings, or groups of them, in which like nodes must not differ.
    same: tuple[str, ...] | None = None
    # Those that are not compared at all, even if a group in `same` holds them.
    may_differ: tuple[str, ...] | None = None

    @property
    def same_settings(self) -> tuple[str, ...]:
        return tuple(name for name in _expanded(self.same) if name not in self.differing_settings)

    @property
    def differing_settings(self) -> tuple[str, ...]:
        return tuple(name for name in _expanded(self.may_differ) if name not in (self.same or ()))


class Learned(msgspec.Struct, frozen=True):
    """Limits that `report --learn` has derived from passing runs, and the figures behind them."""

    # As a run's first line names it: "8 x NVIDIA H100 80GB HBM3".
    hardware: str
    # The floor holds from this order up.
    n: Annotated[int, msgspec.Meta(ge=1, le=1 << 31)]
    linpack_gflops: Floor
    warn_temperature: Amount | None = None
    median_gflops: Amount | None = None
    spread_percent: Annotated[float, msgspec.Meta(ge=0)] | None = None
    units: Count | None = None
    runs: Annotated[int, msgspec.Meta(ge=0)] | None = None
    power_limit_watts: Amount | None = None
    driver: str | None = None

    @property
    def key(self) -> tuple[str, int]:
        return self.hardware, self.n


class LearnedRate(msgspec.Struct, frozen=True):
    """The same for a workload other than Linpack, in that workload's unit."""

    # These three are those of a `Measurement`.
    test: str
    hardware: str
    floor: Floor
    variant: str = ""
    median: Amount | None = None
    spread_percent: Annotated[float, msgspec.Meta(ge=0)] | None = None
    units: Count | None = None
    runs: Annotated[int, msgspec.Meta(ge=0)] | None = None

    @property
    def key(self) -> tuple[str, str, str]:
        return self.test, self.variant, self.hardware


def one_gpu(name: str | None) -> str:
    """Return the `Learned.hardware` of a single GPU of this model."""
    return f"1 x {name}"


Table = TypeVar("Table", GpuPolicy, NodePolicy)


def _overlaid(base: Table, tables: Iterable[Table]) -> Table:
    for table in tables:
        base = replace(base, **{key: value for key, value in asdict(table).items() if value is not None})
    return base


def matches_model(words: str, gpu: Gpu) -> bool:
    """Return whether these are whole words of the GPU's name, in any case. A10 does not match an A100."""
    wanted, name = (" ".join(re.findall(r"[a-z0-9]+", text.lower())) for text in (words, gpu.name or ""))
    return f" {wanted} " in f" {name} "


class Policy(msgspec.Struct, frozen=True):
    format: Literal[1] = 1
    node: NodePolicy = NodePolicy()
    gpu: GpuPolicy = GpuPolicy()
    # By a pattern of host names, and by words of a model's name.
    host: dict[str, NodePolicy] = {}
    model: dict[str, GpuPolicy] = {}
    learned: tuple[Learned, ...] = ()
    cluster: ClusterPolicy = ClusterPolicy()
    learned_rate: tuple[LearnedRate, ...] = ()

    @property
    def learned_limits(self) -> tuple[Learned | LearnedRate, ...]:
        return *self.learned, *self.learned_rate

    @property
    def has_active_floor(self) -> bool:
        """Return whether any GPU or node has a floor that an active test of `check` measures, apart from Linpack."""
        tables = self.gpu, *self.model.values(), self.node, *self.host.values()
        floors = (key for table in tables for key, value in asdict(table).items() if isinstance(value, Floor))
        return any(key not in ("linpack_gflops", "link_bandwidth") for key in floors)

    def for_host(self, host: str) -> NodePolicy:
        names = {host, host.partition(".")[0]}
        return _overlaid(self.node, (table for pattern, table in self.host.items() if fnmatch.filter(names, pattern)))

    def for_gpu(self, gpu: Gpu) -> GpuPolicy:
        """Return a GPU's settings. The site's own override learned ones, and a longer model name a shorter one."""
        degrees = (each.warn_temperature for each in self.learned if each.hardware == one_gpu(gpu.name))
        learned = GpuPolicy(warn_temperature=max(filter(None, degrees), default=None))
        models = (self.model[key] for key in sorted(self.model, key=len) if matches_model(key, gpu))
        return _overlaid(learned, (self.gpu, *models))

    def unmatched_models(self, gpus: Iterable[Gpu]) -> list[str]:
        """Return the names of the [model] tables that are not empty and match none of these GPUs."""
        models = {gpu.name: gpu for gpu in gpus}.values()
        used = (words for words, table in self.model.items() if table != GpuPolicy())
        return [words for words in used if not any(matches_model(words, gpu) for gpu in models)]

    def learned_for(self, hardware: str, n: int) -> Learned | None:
        """Return the limits that were learned at the largest order up to `n`. The rate rises with N, so they apply."""
        fitting = (each for each in self.learned if each.hardware == hardware and each.n <= n)
        return max(fitting, key=lambda each: each.n, default=None)
