"""The results that a burn's rules give, and the commands that can show what is not yet shown."""

import math
import shlex
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias, TypeVar

from msgspec.structs import replace

from linproof.backends.comm.collective import OPERATIONS
from linproof.burnin.loads import Load
from linproof.burnin.log import Log
from linproof.burnin.records import UnitName
from linproof.cluster.narrowing import COLLECTIVE_SPEED
from linproof.cluster.records import AttributedFinding
from linproof.hardware.precision import PRECISIONS
from linproof.policy.floors import Expectation
from linproof.policy.requirement import NOTHING, Outcome, Status
from linproof.workloads.measurement import Measurement

NODE_SCALING = "node-scaling"


def _requirements_of(load: Load) -> list[str]:
    if not load.is_benchmark:
        return [name for name in (load.answers, load.floor, load.if_slow and load.speed()) if name]
    if load.workload.is_collective:
        return [*(f"cluster-{name}" for name in OPERATIONS), COLLECTIVE_SPEED] if load.spans_nodes else [*OPERATIONS]
    variants = PRECISIONS if load is Load.GEMM else ("",)
    names = [load.workload.requirement(Measurement(load.workload.name, variant=each)) for each in variants]
    return names + [load.speed(each) for each in variants if load.if_slow]


# The load that each requirement is about. Where a node without GPUs has another, this is the load of its phase.
LOAD_OF = {name: load for load in Load if load.weight or not load.is_benchmark for name in _requirements_of(load)}
LOAD_OF[NODE_SCALING] = Load.NODE

Key: TypeAlias = tuple[str, UnitName]


class Judged(NamedTuple):
    """The outcome of one requirement for one unit."""

    unit: UnitName
    outcome: Outcome
    # Its rate, and the least rate that a retest must show to clear a failure.
    rate: float | None = None
    least_rate: float | None = None
    # The floors that it was held to, with their sources.
    limits: tuple[Expectation, ...] = ()

    @property
    def key(self) -> Key:
        return self.outcome.name, self.unit


class Asked(NamedTuple):
    """A requirement that is yet to be judged in one campaign."""

    log: Log
    name: str
    required: str
    by_policy: bool = False

    def judged(self, unit: UnitName, status: Status, measured: str, source: str, value: float | None = None) -> Judged:
        subject = self.log.describe(unit)
        return Judged(unit, Outcome(self.name, subject, status, self.required, measured, source, value, self.by_policy))

    def not_shown(self, unit: UnitName, reason: str, command: str = "", measured: str = NOTHING) -> Judged:
        """`command` is the one that would show it. By default that is a resume."""
        outcome = self.judged(unit, "not-shown", measured, reason).outcome
        return Judged(unit, replace(outcome, command=command or resume_command(self.log)))


def right_answers(log: Log, load: Load) -> Asked:
    return Asked(log, load.answers, "every run ends well" if load is Load.COMMAND else "every run right")


class Suspect(NamedTuple):
    """A host that must run a load again before it is failed."""

    load: Load
    host: str


Found: TypeAlias = AttributedFinding | Suspect | Judged
Kind = TypeVar("Kind", AttributedFinding, Suspect, Judged)


def only(kind: type[Kind], found: Iterable[Found]) -> list[Kind]:
    return [each for each in found if isinstance(each, kind)]


def breaking(requirement: str, found: Iterable[Found]) -> Iterator[Found]:
    """Yield the same results, with each finding marked as breaking this requirement."""
    return (replace(each, requirement=requirement) if isinstance(each, AttributedFinding) else each for each in found)


def resume_command(log: Log, *options: str) -> str:
    policy = ("--policy", log.policy_file) if log.policy_file else ()
    return shlex.join(("linproof", "burn", "--resume", "--out", log.folder, *policy, *options))


def command_for(log: Log, workload: str = "linpack") -> str:
    """Return the command that runs a workload on the GPUs, which this campaign may not have as its load."""
    campaign = log.campaign
    has_another_load = campaign.command or campaign.device == "cpu" or workload not in campaign.workloads
    return "linproof burn --policy FILE --out NEW" if has_another_load else resume_command(log)


def new_burn_command(log: Log) -> str:
    """Return the commands for a new burn of the same length, for what a resume cannot show."""
    burn = f"linproof burn --duration {math.ceil(log.campaign.duration)}s --out NEW"
    return f"{burn}, with the same load; then: linproof report {shlex.quote(log.folder)} NEW"
