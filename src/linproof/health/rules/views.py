"""What a rule is given, and how it answers."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from linproof.core.finding import Severity
from linproof.hardware.machine import Gpu, Machine, describe_gpu
from linproof.hardware.readings import PciDevice, Readings, System
from linproof.health.history import RATE_SECONDS, Acknowledgement, History, Sample, Track, samples_of
from linproof.policy.site import GpuPolicy, NodePolicy, Policy

T = TypeVar("T")
NOT_IN_FILE = "The saved file does not hold it."
AS_ROOT = "sudo linproof check"
# NVML's words for a reading that this GPU or driver does not have.
_LACKING = re.compile("Not Supported|Not Found|Invalid Argument|version mismatch|deprecated", re.IGNORECASE)


class Unknown(Exception):
    """The check cannot be made, for this reason, and so its requirement is not shown. `command` would show it."""

    def __init__(self, reason: str, command: str = "") -> None:
        super().__init__(reason)
        self.command = command


class Absent(Unknown):
    """The hardware, driver or saved file has no such reading. Only the policy or an essential rule then asks for it."""


class NotAsked(Unknown):
    """There is nothing to judge here, or this level of check cannot show it."""


def is_lacking(reason: str) -> bool:
    """Whether NVML's reason for giving no reading says that there is none to give."""
    return bool(_LACKING.search(reason))


class Measured(NamedTuple):
    """What a rule has seen. Its requirement is met only if it yields one of these."""

    text: str
    value: float | None = None
    # The default requirement, where that depends on the hardware.
    required: str | None = None


class Fault(NamedTuple):
    id: str
    severity: Severity
    evidence: str
    # `{gpu}` stands for the GPU, as nvidia-smi takes it.
    fix: str = ""
    # For a rule of the node, the GPU that is at fault.
    gpu: Gpu | None = None


def known(value: T | None, reason: str) -> T:
    if value is None:
        raise Absent(reason)
    return value


@dataclass(frozen=True)
class NodeView:
    machine: Machine
    site: Policy
    is_live: bool = False
    history: History | None = None
    repaired: Acknowledgement | None = None
    # A job is about to get these GPUs, or has just left them.
    between_jobs: bool = False

    @property
    def host(self) -> str:
        return self.machine.host or "node"

    @cached_property
    def policy(self) -> NodePolicy:
        return self.site.for_host(self.host)

    @property
    def system(self) -> System:
        if self.machine.system is None and self.is_live:
            raise Unknown("The node's state could not be read.")
        return known(self.machine.system, NOT_IN_FILE)

    def describe(self, gpu: Gpu | None) -> str:
        """The subject of a finding: the GPU, or else the node."""
        return describe_gpu(self.host, gpu) if gpu else self.host

    def pci(self, kind: str) -> list[PciDevice]:
        return [device for device in known(self.system.pci, "There is no /sys/bus/pci.") if device.kind == kind]

    def require_gpus(self) -> None:
        if not (self.machine.gpus or self.machine.pci_gpus):
            raise NotAsked("The node has no NVIDIA GPU.")

    def require_host(self) -> None:
        if self.machine.in_container:
            raise Absent("A container does not show the host's.")

    @cached_property
    def _now(self) -> dict[str, Sample]:
        return samples_of(self.machine)

    def _growth(self, key: str, counter: str, since: Callable[[Track, float], Sample]) -> tuple[int, float]:
        track, now = self.history.tracks.get(key) if self.history else None, self._now.get(key)
        before = track and now and since(track, now.seconds)
        if not (now and before and counter in before.counters):
            raise NotAsked("No earlier check of this boot has counted it.")
        return max(now.counters[counter] - before.counters[counter], 0), now.seconds - before.seconds

    def new(self, key: str, counter: str) -> int:
        """Since the first check of this boot, or since it was acknowledged."""
        return self._growth(key, counter, lambda track, _: track.first)[0]

    def a_minute(self, key: str, counter: str) -> float:
        count, seconds = self._growth(key, counter, Track.rate_base)
        return 60 * count / max(seconds, RATE_SECONDS)


@dataclass(frozen=True)
class GpuView:
    node: NodeView
    gpu: Gpu

    @cached_property
    def policy(self) -> GpuPolicy:
        return self.node.site.for_gpu(self.gpu)

    @property
    def readings(self) -> Readings:
        return known(self.gpu.readings, NOT_IN_FILE)

    def need(self, name: str) -> Any:
        """A reading without which the check cannot be made."""
        value, reason = getattr(self.readings, name), self.readings.unread.get(name)
        if value is not None:
            return value
        if reason is None:
            raise Absent("The driver does not give it." if self.node.is_live else NOT_IN_FILE)
        if "Permission" in reason:
            raise Unknown(f"NVML says: {reason}. It takes root.", AS_ROOT)
        raise (Absent if is_lacking(reason) else Unknown)(f"NVML says: {reason}.")

    def of_siblings(self, name: str) -> list[Any]:
        """That reading of the node's GPUs of this model, this one among them."""
        alike = (gpu.readings for gpu in self.node.machine.gpus if gpu.name == self.gpu.name and not gpu.error)
        return [value for readings in alike if (value := getattr(readings, name, None)) is not None]

    @property
    def in_guest(self) -> bool:
        system = self.node.machine.system
        return bool(self.readings.in_guest or (system and system.is_guest))

    def new(self, counter: str) -> int:
        self.need(counter)
        return self.node.new(self.gpu.key, counter)

    def a_minute(self, counter: str) -> float:
        self.need(counter)
        return self.node.a_minute(self.gpu.key, counter)


View = TypeVar("View", GpuView, NodeView)
Answers: TypeAlias = Iterable[Fault | Measured]


@dataclass(frozen=True)
class Rule(Generic[View]):
    """A check. One that requires nothing, by default or by the policy, only gives advice."""

    judge: Callable[[View], Answers]
    # What it requires by default.
    required: str | None = None
    # The policy's keys that it judges, each with the words for what the key's value requires.
    keys: Mapping[str, str] = field(default_factory=dict)
    # Whether nothing passes without it, even where the reading is absent.
    is_essential: Callable[[View], bool] = lambda view: False
    source: str = "NVML"


def always(view: object) -> bool:
    return True


GpuRule: TypeAlias = Rule[GpuView]
NodeRule: TypeAlias = Rule[NodeView]
ONCE_REPAIRED = "After the repair: linproof check --acknowledge"
