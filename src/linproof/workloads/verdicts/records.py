"""What is judged, and what comes of it."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, Self, TypeAlias

from linproof.core.finding import Finding, Severity
from linproof.hardware.machine import NO_NUMBER, Gpu, Machine, describe_gpu
from linproof.policy.floors import Expectation
from linproof.policy.requirement import Outcome
from linproof.workloads.measurement import Measurement
from linproof.workloads.registry import WORKLOADS

Kind: TypeAlias = Literal["stuck", "error", "wrong", "low"]


class Node(NamedTuple):
    """A node on which something was measured."""

    host: str
    machine: Machine
    # Its boards and MIG devices, by their keys.
    gpus: Mapping[str, Gpu]

    @classmethod
    def of(cls, host: str, machine: Machine, gpus: Iterable[Gpu] = ()) -> Self:
        return cls(host, machine, {gpu.key: gpu for gpu in (*machine.gpus, *gpus)})

    def gpu(self, key: str) -> Gpu:
        # A GPU that was lost during the test may no longer report its UUID.
        return self.gpus.get(key) or Gpu(NO_NUMBER, key)

    def describe(self, key: str | None) -> str:
        return describe_gpu(self.host, self.gpu(key)) if key else self.host


class Trouble(NamedTuple):
    """What is wrong with one measurement."""

    kind: Kind
    severity: Severity
    evidence: str


class Fault(NamedTuple):
    """A finding that explains one or more measurements, and the nodes and GPU that it is about."""

    finding: Finding
    kind: Kind
    hosts: tuple[str, ...]
    gpu: str | None


class Verdict(NamedTuple):
    made: Measurement
    # What its value was held to: a floor, its peers, both or neither.
    limits: tuple[Expectation, ...]
    # None if the hardware has nothing to test, and the policy does not ask for it.
    outcome: Outcome | None
    trouble: Trouble | None
    fault: Fault | None

    @property
    def gpu(self) -> str | None:
        """The GPU that the outcome is about: the faulty one, or else the first of any test but a collective."""
        own = None if WORKLOADS[self.made.test].is_collective or not self.made.gpus else self.made.gpus[0]
        return self.fault.gpu if own and self.fault and self.fault.gpu in self.made.gpus else own
