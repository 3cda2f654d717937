"""The messages between the coordinator, the agent on each node, and that agent's children."""

from typing import TypeAlias

import msgspec

from linproof.cluster.records import AttributedFinding, Point
from linproof.hardware.machine import Gpu, Machine
from linproof.launch.resources import DeviceChoice, RankResources
from linproof.policy.site import DEFAULT_TIMEOUT_SECONDS, Policy
from linproof.workloads.measurement import Measurement
from linproof.workloads.registry import AnyWorkload


class AgentConfig(msgspec.Struct, frozen=True, tag=True):
    """An agent's first message."""

    policy: Policy = Policy()
    device: DeviceChoice = "auto"
    # An agent or a workload that is silent for this many seconds has hung.
    timeout: float = 120.0
    # The time that one point of telemetry covers.
    seconds_per_point: float = 2.0
    # An id for the node to remember. Its first report lists the ids that it was given before.
    remember_as: str | None = None
    # The coordinator fills in each agent's own host.
    host: str = ""
    # A node's first check runs the active tests that have a floor in the policy, except these.
    measured_later: tuple[str, ...] = ()
    # Whether that check times the CPUs and any unknown GPU, as the planner of a Linpack needs.
    for_linpack: bool = True

    @property
    def driver_timeout(self) -> float:
        return self.policy.for_host(self.host).timeout_seconds or DEFAULT_TIMEOUT_SECONDS


class Inspect(msgspec.Struct, frozen=True, tag=True):
    """Check the node's health. For the child that does it, the agent adds its config and its first snapshot."""

    config: AgentConfig | None = None
    since: Machine | None = None


class Task(msgspec.Struct, frozen=True):
    """A workload for an agent to run on its node."""

    workload: AnyWorkload
    # The keys of the GPUs that it may use. With none, it has the whole node.
    gpus: tuple[str, ...] = ()
    # Seconds before it starts.
    delay: float = 0.0
    # For a workload that makes one run each time it is started: how often to start it, while it ends well.
    # With None it is started again until the next `Start`.
    starts: int | None = 1


class Start(msgspec.Struct, frozen=True, tag=True):
    """Stop whatever runs, and run these tasks side by side. The agent answers with `Done`."""

    number: int
    tasks: tuple[Task, ...] = ()


class Watch(msgspec.Struct, frozen=True, tag=True):
    """Read these GPUs' sensors and the kernel's log, until stopped."""

    config: AgentConfig
    machine: Machine
    # The driver's number of each GPU, by its key.
    gpus: dict[str, int]


class NodeReport(msgspec.Struct, frozen=True, tag=True):
    """The answer to `Inspect`."""

    machine: Machine
    findings: tuple[AttributedFinding, ...]
    # Only a node's first report has the rest. These are the whole boards or MIG devices that it was given.
    gpus: tuple[Gpu, ...] = ()
    # The results of the workloads for which the policy has a floor.
    measurements: tuple[Measurement, ...] = ()
    earlier_ids: tuple[str, ...] = ()
    # With only the GPUs that are fit to be loaded. None if the node is to have no load.
    resources: RankResources | None = None


class Done(msgspec.Struct, frozen=True, tag=True):
    """All the tasks of the `Start` with this number have ended."""

    number: int


class Points(msgspec.Struct, frozen=True, tag=True):
    """Telemetry. With no points it is a heartbeat."""

    points: tuple[Point, ...] = ()


class TaskMeasured(msgspec.Struct, frozen=True, tag=True):
    # The number of the `Start`, and the task's index in it.
    number: int
    index: int
    measurement: Measurement


class Alert(msgspec.Struct, frozen=True, tag=True):
    """Something has happened to a node or GPU. After a failure it gets no more load."""

    finding: AttributedFinding


Order: TypeAlias = AgentConfig | Inspect | Start
Answer: TypeAlias = NodeReport | Done | Points | TaskMeasured | Alert
