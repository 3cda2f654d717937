"""The views of a node and of a GPU that a rule is given, and the values that a rule yields or raises."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from linproof.core.finding import Severity
from linproof.hardware.machine import Gpu, Machine, describe_gpu
from linproof.hardware.readings import PciDevice, Readings, System
from linproof.health.history import RATE_SECONDS, Acknowledgement, CounterTrack, History, Sample, samples_of
from linproof.policy.site import GpuPolicy, NodePolicy, Policy

T = TypeVar("T")
NOT_IN_FILE = "The saved file does not hold it."
ONCE_REPAIRED = "After the repair: linproof check --acknowledge"
# NVML's errors for a reading that this GPU or driver does not have.
_LACKING = re.compile("Not Supported|Not Found|Invalid Argument|version mismatch|deprecated", re.IGNORECASE)


class Unknown(Exception):
    """The check cannot be made, so its requirement is not shown. `command` is the command that would show it."""

    def __init__(self, reason: str, command: str = "") -> None:
        super().__init__(reason)
        self.command = command


class Absent(Unknown):
    """The hardware, driver or saved file has no such reading. This matters only to the policy or an essential rule."""


class NotAsked(Unknown):
    """The check does not apply here, or this level of check cannot make it."""


def needs_root(reason: str) -> Unknown:
    return Unknown(reason, "sudo linproof check")


def is_lacking(reason: str) -> bool:
    """Return whether this NVML error means that the GPU or driver has no such reading."""
    return bool(_LACKING.search(reason))


class Measured(NamedTuple):
    """A value that a rule has measured. A requirement is met only if its rule yields one."""

    text: str
    value: float | None = None
    # The default requirement, where that depends on the hardware.
    required: str | None = None


class Fault(NamedTuple):
    """A problem that a rule has found. It becomes a `Finding`."""

    id: str
    severity: Severity
    evidence: str
    # `{gpu}` is replaced by a name of the GPU that nvidia-smi accepts.
    fix: str = ""
    # A rule for the whole node names the faulty GPU here.
    gpu: Gpu | None = None
    # The line of a log that first shows it.
    line: int | None = None


def known(value: T | None, reason: str = NOT_IN_FILE) -> T:
    """Return the value, or raise `Absent` with this reason if it is None."""
    if value is None:
        raise Absent(reason)
    return value


@dataclass(frozen=True, eq=False, repr=False)
class NodeView:
    machine: Machine
    site_policy: Policy
    is_live: bool = False
    history: History | None = None
    repaired: Acknowledgement | None = None
    # Whether a job is about to start on these GPUs, or has just ended.
    between_jobs: bool = False
    # Whether the machine was read before its log's faults, as in a burn, so that it shows no recovery from them.
    is_older_than_its_log: bool = False

    @property
    def host(self) -> str:
        return self.machine.host or "node"

    @cached_property
    def policy(self) -> NodePolicy:
        return self.site_policy.for_host(self.host)

    @property
    def system(self) -> System:
        if self.machine.system is None and self.is_live:
            raise Unknown("The node's state could not be read.")
        return known(self.machine.system)

    @property
    def has_driver_failed(self) -> bool:
        return bool(self.machine.stuck or (self.machine.driver_error and self.machine.pci_gpus))

    def describe(self, gpu: Gpu | None) -> str:
        """Return the subject of a finding: the GPU if there is one, or else the node."""
        return describe_gpu(self.host, gpu) if gpu else self.host

    def pci(self, kind: str) -> list[PciDevice]:
        if self.machine.lspci:
            return self.machine.pci_devices_of(kind)
        return [device for device in known(self.system.pci, "There is no /sys/bus/pci.") if device.kind == kind]

    def require_gpus(self) -> None:
        if not (self.machine.gpus or self.machine.pci_gpus):
            raise NotAsked("The node has no NVIDIA GPU.")

    def require_host(self) -> None:
        if self.machine.in_container:
            raise Absent("A container does not show the host's set-up.")

    @cached_property
    def _now(self) -> dict[str, Sample]:
        return samples_of(self.machine)

    def _growth(self, key: str, counter: str, since: Callable[[CounterTrack, float], Sample]) -> tuple[int, float]:
        track, now = self.history.tracks.get(key) if self.history else None, self._now.get(key)
        before = track and now and since(track, now.seconds)
        if not (now and before and counter in before.counters):
            raise NotAsked("No earlier check of this boot has counted it.")
        return max(now.counters[counter] - before.counters[counter], 0), now.seconds - before.seconds

    def increase(self, key: str, counter: str) -> int:
        """Return how much a counter has grown since the first check of this boot, or since it was acknowledged."""
        return self._growth(key, counter, lambda track, _: track.first)[0]

    def per_minute(self, key: str, counter: str) -> float:
        count, seconds = self._growth(key, counter, CounterTrack.rate_base)
        return 60 * count / max(seconds, RATE_SECONDS)


@dataclass(frozen=True, eq=False, repr=False)
class GpuView:
    node: NodeView
    gpu: Gpu

    @cached_property
    def policy(self) -> GpuPolicy:
        return self.node.site_policy.for_gpu(self.gpu)

    @property
    def readings(self) -> Readings:
        return known(self.gpu.readings)

    def need(self, name: str) -> Any:
        """Return a reading, or raise `Unknown` or `Absent` with the reason why it is missing."""
        value, reason = getattr(self.readings, name), self.readings.unread.get(name)
        if value is not None:
            return value
        if reason is None:
            raise Absent("The driver does not give it." if self.node.is_live else NOT_IN_FILE)
        if "Permission" in reason:
            raise needs_root(f"NVML says: {reason}. It needs root.")
        raise (Absent if is_lacking(reason) else Unknown)(f"NVML says: {reason}.")

    def sibling_values(self, name: str) -> list[Any]:
        """Return this reading from each of the node's GPUs of the same model, including this one."""
        alike = (gpu.readings for gpu in self.node.machine.gpus if gpu.name == self.gpu.name and not gpu.error)
        return [value for readings in alike if (value := getattr(readings, name, None)) is not None]

    @property
    def in_guest(self) -> bool:
        system = self.node.machine.system
        return bool(self.readings.in_guest or (system and system.is_guest))

    def increase(self, counter: str) -> int:
        self.need(counter)
        return self.node.increase(self.gpu.key, counter)

    def per_minute(self, counter: str) -> float:
        self.need(counter)
        return self.node.per_minute(self.gpu.key, counter)


View = TypeVar("View", GpuView, NodeView)
Answers: TypeAlias = Iterable[Fault | Measured]


@dataclass(frozen=True, eq=False, repr=False)
class Rule(Generic[View]):
    """A health check. If neither its default nor the policy requires anything, it only gives advice."""

    judge: Callable[[View], Answers]
    # The text of its default requirement.
    required: str | None = None
    # The policy keys that it judges, each with a template for the requirement's text.
    keys: Mapping[str, str] = field(default_factory=dict)
    # Whether an absent reading prevents a pass, even if the policy does not ask for it.
    is_essential: Callable[[View], bool] = lambda view: False
    source: str = "NVML"
    # What the policy requires of it, where that is not the value of some `keys`.
    stated: Callable[[View], str] = lambda view: ""
