"""What passes between the coordinator, the agent on each node, and that agent's children."""

from typing import TypeAlias

import msgspec

from linproof.burnin.records import Checkup, Incident, Load, Point, Size, Work
from linproof.hardware.machine import Machine
from linproof.launch.resources import DeviceChoice, DeviceKind, RankResources
from linproof.policy.site import Policy


class AgentConfig(msgspec.Struct, frozen=True, tag=True):
    """An agent's first order."""

    host: str
    policy: Policy
    device: DeviceChoice
    timeout: float
    seconds_a_point: float
    campaign_id: str


class Examine(msgspec.Struct, frozen=True, tag=True):
    """Check the node's health. For the child that does it, the agent adds the terms and its first snapshot."""

    config: AgentConfig | None = None
    since: Machine | None = None


class Task(msgspec.Struct, frozen=True, tag=True):
    """A load, repeated for about so many seconds."""

    load: Load
    seconds: float
    least_runs: int = 1
    rerun: bool = False
    delay: float = 0.0
    # Of Linpack.
    size: Size | None = None
    device: DeviceKind = "cpu"
    gpu: str | None = None
    command: tuple[str, ...] = ()


class Start(msgspec.Struct, frozen=True, tag=True):
    """All at once, in place of whatever runs. With no tasks it is a halt, and a roll call."""

    number: int
    tasks: tuple[Task, ...] = ()


class Watch(msgspec.Struct, frozen=True, tag=True):
    config: AgentConfig
    machine: Machine
    # NVML's number of each, by key.
    gpus: dict[str, int]


class Examined(msgspec.Struct, frozen=True, tag=True):
    checkup: Checkup
    # With the GPUs that may be loaded. None if the node is to have no load.
    resources: RankResources | None


class Done(msgspec.Struct, frozen=True, tag=True):
    """With the `Start` of this number."""

    number: int


class Points(msgspec.Struct, frozen=True, tag=True):
    """With none, a sign of life."""

    points: tuple[Point, ...] = ()


class Stored(msgspec.Struct, frozen=True, tag=True):
    """For the campaign's folder."""

    entry: Work | Incident


Order: TypeAlias = AgentConfig | Examine | Start
Answer: TypeAlias = Examined | Done | Points | Stored
