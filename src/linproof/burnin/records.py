"""What a campaign stores. Later releases must open it: add fields with defaults, and change none."""

import math
from typing import Annotated, Literal, TypeAlias

import msgspec

from linproof.core.finding import Finding
from linproof.hardware.machine import Gpu, Machine
from linproof.launch.resources import DeviceChoice
from linproof.policy.site import Policy
from linproof.workloads.base import Measurement

# Linpack on one GPU, on a node's GPUs, on its CPUs, on two nodes and on all; host memory; one NIC; the site's own.
Load: TypeAlias = Literal["gpu", "node", "cpu", "pair", "all", "memory", "link", "command"]
LOAD_TITLES: dict[Load, str] = {
    "gpu": "Linpack on each GPU",
    "node": "Linpack on each node",
    "cpu": "Linpack on the CPUs",
    "pair": "Linpack on pairs of nodes",
    "all": "Linpack on all nodes",
    "memory": "Host memory",
    "link": "Bandwidth between nodes",
    "command": "The site's command",
}
# A host, and the key of one of its GPUs or else None.
UnitName: TypeAlias = tuple[str, str | None]
CLUSTER: UnitName = ("", None)
# A slowdown that lasts this long is a failure, so no GPU may go unwatched for longer.
LONGEST_UNWATCHED_SECONDS = 10
_POINTS, _LEAST_SECONDS_A_POINT = 240, 2


class Size(msgspec.Struct, frozen=True):
    n: int
    nb: int
    ranks: int
    # Whether it is as large as a burn makes that load, so that a floor of the policy applies.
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
    # By load and hardware. Once chosen they stay, so that rates and digests can be compared.
    sizes: dict[str, Size] = {}
    # Whether the hosts came from a host file.
    over_ssh: bool = False
    # The whole command, if it has credentials, encrypted with a key that stays in the user's state folder.
    encrypted_command: str = ""
    # How many entries each sitting before the latest has stored, so that the loss of its last ones shows.
    entry_counts: tuple[int, ...] = ()

    @property
    def seconds_a_point(self) -> float:
        """The stretch of time that one point of telemetry stands for."""
        return max(self.duration / _POINTS, _LEAST_SECONDS_A_POINT)

    def covers(self, other: "Campaign") -> bool:
        """Whether it loads a host with all that the other does."""
        return self.command == other.command and (self.device != "cpu" or other.device == "cpu")


class AttributedFinding(msgspec.Struct, frozen=True):
    """A finding, and whom it is about. One about the fleet as a whole has no hosts."""

    finding: Finding
    hosts: tuple[str, ...] = ()
    gpu: str | None = None
    # The requirement that a failure breaks. In a checkup it is the name of the check.
    requirement: str = ""

    def __post_init__(self) -> None:
        if self.gpu and not self.hosts:
            raise ValueError("a GPU is blamed on no host")


class _Entry(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind"):
    # Seconds of load that the campaign had had. The coordinator counts them, so the nodes' clocks do not matter.
    at: float = 0.0


class Checkup(_Entry, frozen=True, tag="checkup"):
    host: str
    when: Literal["before", "after"]
    machine: Machine
    # Those that the burn is answerable for: whole boards or MIG devices.
    gpus: tuple[Gpu, ...] = ()
    blames: tuple[AttributedFinding, ...] = ()
    # Of the active tests for which the policy has a floor.
    measurements: tuple[Measurement, ...] = ()
    # The ids of the campaigns that this node remembers. They put campaigns in order whatever the clocks say.
    earlier_burns: tuple[str, ...] = ()


class Work(_Entry, frozen=True, tag="work"):
    """One run of one load."""

    load: Load
    hosts: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    gpu: str | None = None
    # Of a link: the adapter at both ends, or "" for the default route.
    port: str | None = None
    hardware: str = ""
    n: int | None = None
    is_full_size: bool = False
    # Of host memory: how much was tested.
    memory_bytes: int | None = None
    # Seconds since 1970.
    started: float | None = None
    seconds: float = 0.0
    # GFLOP/s; GB/s for memory and links; runs an hour for a command.
    rate: float | None = None
    # What a link's port should carry.
    nominal_rate: float | None = None
    residual: float | None = None
    digest: str | None = None
    numerics: str | None = None
    # What came out wrong, or why nothing came out.
    wrong: str | None = None
    error: str | None = None
    # Whether it was run to try a suspect again.
    rerun: bool = False
    # Of its one GPU meanwhile: the highest temperature, the means, all clock events, and whether it had company.
    temperature: Annotated[float, msgspec.Meta(ge=-(2**32), le=2**32)] | None = None
    watts: float | None = None
    clock_mhz: float | None = None
    clock_events: int = 0
    shared: bool = False

    @property
    def is_good(self) -> bool:
        return 0 < (self.rate or 0) < math.inf and not (self.wrong or self.error)


class Point(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """One GPU over a stretch of time: the highest temperature and counts, the means, and all clock events."""

    gpu: str
    temperature: float | None = None
    watts: float | None = None
    clock_mhz: float | None = None
    busy_percent: float | None = None
    clock_events: int | None = None
    corrected_errors: int | None = None
    uncorrected_errors: int | None = None
    processes: int | None = None
    # Whether NVML's events were watched for Xids, where the kernel's log cannot be read.
    xid_events: bool | None = None


class Trace(_Entry, frozen=True, tag="trace"):
    points: dict[str, tuple[Point, ...]]


class Incident(_Entry, frozen=True, tag="incident"):
    """Something that happened under load. After a failure its GPU or node is loaded no more."""

    blame: AttributedFinding


class Ending(_Entry, frozen=True, tag="ending"):
    # Why the burn stopped before it was done.
    cut_by: str | None = None
    # Some of the failures as they then stood. They count only if other entries are lost.
    failures: tuple[AttributedFinding, ...] = ()
    # The hosts that had fallen silent before a signal came, and so were not stopped by it.
    silent: tuple[str, ...] = ()


Entry: TypeAlias = Checkup | Work | Trace | Incident | Ending
