"""What a campaign stores. Later releases must read it, so add fields with defaults and change none."""

from typing import Annotated, Literal, Self, TypeAlias

import msgspec

from linproof.burnin.loads import CHOICES, Load, Scope
from linproof.cluster.records import AttributedFinding, Point
from linproof.hardware.machine import Gpu, Machine
from linproof.launch.resources import DeviceChoice
from linproof.policy.site import Policy
from linproof.workloads.base import Workload
from linproof.workloads.measurement import Conditions, Measurement
from linproof.workloads.registry import BENCHMARKS, instances_of

# A host, and the key of one of its GPUs or else None.
UnitName: TypeAlias = tuple[str, str | None]
CLUSTER: UnitName = ("", None)
Temperature = Annotated[float, msgspec.Meta(ge=-(2**32), le=2**32)]
_POINTS, _LEAST_SECONDS_PER_POINT = 240, 2


class Size(msgspec.Struct, frozen=True):
    n: int
    nb: int
    ranks: int
    # Whether it is the largest size that a burn gives this load. Only then does a floor of the policy apply.
    is_full: bool = False


class Campaign(msgspec.Struct, frozen=True):
    id: str
    version: str
    # Seconds since 1970.
    started: Annotated[float, msgspec.Meta(ge=0, le=1e11)]
    duration: Annotated[float, msgspec.Meta(gt=0, le=1e11)]
    hosts: tuple[str, ...]
    device: DeviceChoice = "auto"
    # With its credentials masked.
    command: tuple[str, ...] = ()
    policy: Policy = Policy()
    # By load and hardware. A size is chosen once, so that rates and digests can be compared.
    sizes: dict[str, Size] = {}
    # Whether the hosts came from a host file.
    over_ssh: bool = False
    # The whole command, if it has credentials, encrypted with a key that stays in the user's state folder.
    encrypted_command: str = ""
    # How many files each attempt before the latest has stored, so that the loss of its last ones is noticed.
    entry_counts: tuple[int, ...] = ()
    # By their names in `CHOICES`. A campaign that does not list them has these three.
    workloads: tuple[str, ...] = ("linpack", "host-memory", "link")
    # Whether `--workloads` named them, so that each of them must run somewhere.
    is_chosen: bool = False
    # For the page to sign.
    site: str | None = None
    order: str | None = None
    vendor: str | None = None

    @property
    def seconds_per_point(self) -> float:
        """The time that one point of telemetry covers."""
        return max(self.duration / _POINTS, _LEAST_SECONDS_PER_POINT)

    def covers(self, other: "Campaign") -> bool:
        """Return whether this campaign gives a host all the loads that the other does."""
        has_workloads = bool(self.command) or set(self.workloads) >= set(other.workloads)
        return self.command == other.command and has_workloads and (self.device != "cpu" or other.device == "cpu")

    def runs(self, load: Load) -> bool:
        """Return whether this load is one of the campaign's."""
        # On CPUs HPL-MxP loads nothing that Linpack and GEMM do not.
        if load is Load.CPU_MIXED and not self.is_chosen:
            return False
        return load is Load.COMMAND if self.command else any(name in self.workloads for name in load.choices)

    @property
    def tests(self) -> tuple[str, ...]:
        """The active tests of `check` that are among its loads."""
        return () if self.command else tuple(each.name for name, each in BENCHMARKS.items() if name in self.workloads)

    def workload_of(self, load: Load, host: str) -> Workload | None:
        """Return the workload of a load that `is_benchmark`, unless the campaign or the policy leaves it out."""
        off = self.policy.for_host(host).skip or ()
        kinds = (CHOICES[name] for name in load.choices if name in self.workloads and not self.command)
        return next(iter(instances_of(each for each in kinds if each.name not in off)), None)


class _Entry(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind"):
    # The campaign's seconds under load so far. The coordinator counts them, so the nodes' clocks do not matter.
    at: float = 0.0


class Checkup(_Entry, frozen=True, tag="checkup"):
    host: str
    when: Literal["before", "after"]
    machine: Machine
    # The whole boards or MIG devices that the burn must test.
    gpus: tuple[Gpu, ...] = ()
    findings: tuple[AttributedFinding, ...] = msgspec.field(default=(), name="blames")
    # The results of the active tests for which the policy has a floor.
    measurements: tuple[Measurement, ...] = ()
    # The ids of the campaigns that this node remembers. They put campaigns in order whatever the clocks say.
    earlier_burns: tuple[str, ...] = ()


def _rounded(value: float | None, decimals: int) -> float | None:
    """Drop the digits that no sensor or clock has. They would be a quarter of a large campaign's bytes."""
    return value and round(value, decimals)


class StoredRun(_Entry, frozen=True, tag="work"):
    """A `Measurement` of one of the loads, in the layout in which campaigns store it."""

    load: Load
    hosts: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    gpu: str | None = None
    # For a link: the adapter at both ends, or "" for the default route.
    port: str | None = None
    hardware: str = ""
    n: int | None = None
    is_full_size: bool = False
    # For host memory: how much was tested.
    memory_bytes: int | None = None
    # Seconds since 1970.
    started: float | None = None
    seconds: float = 0.0
    # In the unit of the load's workload.
    rate: float | None = None
    # What a link's port should carry.
    nominal_rate: float | None = None
    residual: float | None = None
    digest: str | None = None
    numerics: str | None = None
    # What came out wrong, or why nothing came out.
    wrong: str | None = None
    error: str | None = None
    # Whether it was run to test a suspect again.
    rerun: bool = False
    # The `Conditions` of its GPU, if it ran on one.
    temperature: Temperature | None = None
    watts: float | None = None
    clock_mhz: float | None = None
    clock_events: int = 0
    shared: bool = False
    # The rest is for a load that `is_benchmark`, and is as in a `Measurement`. A collective's variant is its name.
    variant: str = ""
    detail: str = ""
    # The GPU that `gpu` copied to.
    peer: str | None = None
    seed: int | None = None
    ranks: int | None = None
    bytes: int | None = None
    route: str | None = None
    absent: bool = False
    # For HPL-MxP: the steps of refinement, and `rate` as a share of the rate of the LU alone. The share has three
    # decimals, so that like runs have few different values, and are stored together.
    iterations: int | None = None
    lu_share: float | None = None

    @classmethod
    def from_measurement(cls, load: Load, made: Measurement, *, is_full_size: bool, rerun: bool) -> Self:
        state = made.conditions or Conditions()
        return cls(
            load,
            made.hosts,
            made.gpus[0] if load.scope is Scope.GPU else None,
            made.detail if load is Load.LINK else None,
            made.hardware,
            made.n,
            is_full_size,
            made.memory_bytes,
            _rounded(made.started, 3),
            round(made.seconds or 0.0, 6),
            made.value,
            made.nominal,
            made.residual,
            made.digest,
            made.numerics,
            made.wrong,
            # A burn has the node to itself, so a run that could not be made has failed.
            "It never returned." if made.stuck else made.error or (None if made.absent else made.skipped),
            rerun,
            state.temperature,
            _rounded(state.watts, 1),
            _rounded(state.clock_mhz, 1),
            state.clock_events,
            state.shared,
            variant=made.test if load.workload.is_collective else made.variant,
            detail=made.detail if load.is_benchmark else "",
            peer=made.gpus[1] if load is Load.PEER else None,
            seed=made.seed,
            ranks=made.ranks,
            bytes=made.bytes,
            route=", ".join(made.sweep.routes) or None if made.sweep else None,
            absent=made.absent,
            iterations=made.iterations,
            lu_share=round(made.value / made.lu_gflops, 3) if made.value and made.lu_gflops else None,
        )

    @property
    def lu_rate(self) -> float | None:
        return self.rate / self.lu_share if self.rate and self.lu_share else None

    @property
    def figure(self) -> tuple[str, str]:
        """The name and the variant of its test, as a `Measurement` has them."""
        workload = self.load.workload
        return (self.variant, "") if workload.is_collective else (workload.name, self.variant)

    def as_measurement(self, gpus: tuple[str, ...]) -> Measurement:
        """Return what it measured on these GPUs, without the result."""
        (test, variant), unit = self.figure, self.load.workload.unit
        made = Measurement(test, gpus, self.detail, unit=unit, hosts=self.hosts, hardware=self.hardware)
        return msgspec.structs.replace(made, variant=variant, seed=self.seed, ranks=self.ranks, bytes=self.bytes)


class Trace(_Entry, frozen=True, tag="trace"):
    points: dict[str, tuple[Point, ...]]


class Incident(_Entry, frozen=True, tag="incident"):
    """Something that happened under load. After a failure its GPU or node gets no more load."""

    attributed: AttributedFinding = msgspec.field(name="blame")


class Ending(_Entry, frozen=True, tag="ending"):
    # Why the burn stopped before it was done.
    cut_by: str | None = None
    # Some of the failures known at that time. They count only if other entries are lost.
    failures: tuple[AttributedFinding, ...] = ()
    # The hosts that were already silent when the burn was stopped, and so had no clean stop.
    silent: tuple[str, ...] = ()


Entry: TypeAlias = Checkup | StoredRun | Trace | Incident | Ending
