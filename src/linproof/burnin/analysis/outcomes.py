"""A burn's requirements by name, and how its rules say what became of one."""

import math
import shlex
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias, TypeVar

from msgspec.structs import replace

from linproof.burnin.loads import Load
from linproof.burnin.log import Log
from linproof.burnin.records import UnitName
from linproof.cluster.records import AttributedFinding
from linproof.policy.requirement import NOTHING, Outcome, Status

NODE_SCALING = "node-scaling"
# The load that each requirement is about.
LOAD_OF = {name: load for load in Load for name in (load.answers, load.floor, load.if_slow and load.speed) if name}
LOAD_OF[NODE_SCALING] = Load.NODE

Key: TypeAlias = tuple[str, UnitName]


class Judged(NamedTuple):
    """An outcome, and whose it is."""

    unit: UnitName
    outcome: Outcome
    # The rate that it has, and the least that a retest must show to clear a failure.
    rate: float | None = None
    least_rate: float | None = None

    @property
    def key(self) -> Key:
        return self.outcome.name, self.unit


class Asked(NamedTuple):
    """A requirement that is yet to be judged."""

    name: str
    required: str
    by_policy: bool = False

    def judged(
        self, log: Log, unit: UnitName, status: Status, measured: str, evidence: str, value: float | None = None
    ) -> Judged:
        return Judged(
            unit,
            Outcome(self.name, log.describe(unit), status, self.required, measured, evidence, value, self.by_policy),
        )

    def not_shown(self, log: Log, unit: UnitName, reason: str, command: str, measured: str = NOTHING) -> Judged:
        outcome = self.judged(log, unit, "not-shown", measured, reason).outcome
        return Judged(unit, replace(outcome, command=command))


def right_answers(load: Load) -> Asked:
    return Asked(load.answers, "every run ends well" if load is Load.COMMAND else "every run right")


class Suspect(NamedTuple):
    """To be run again before it is condemned."""

    load: Load
    host: str


Found: TypeAlias = AttributedFinding | Suspect | Judged
Kind = TypeVar("Kind", AttributedFinding, Suspect, Judged)


def only(kind: type[Kind], found: Iterable[Found]) -> list[Kind]:
    return [each for each in found if isinstance(each, kind)]


def breaking(requirement: str, found: Iterable[Found]) -> Iterator[Found]:
    """The same, with each blame set against this requirement."""
    return (replace(each, requirement=requirement) if isinstance(each, AttributedFinding) else each for each in found)


def is_switched_off(log: Log, host: str, check: str) -> bool:
    return check in (log.campaign.policy.for_host(host).skip or ())


def resume_command(log: Log, *options: str) -> str:
    policy = ("--policy", log.policy_file) if log.policy_file else ()
    return shlex.join(("linproof", "burn", "--resume", "--out", log.folder, *policy, *options))


def linpack_command(log: Log) -> str:
    """For what takes Linpack on the GPUs, which this campaign may not have as its load."""
    has_another_load = log.campaign.command or log.campaign.device == "cpu"
    return "linproof burn --policy FILE --out NEW" if has_another_load else resume_command(log)


def new_burn_command(log: Log) -> str:
    """For what only a burn of the same length can make up for."""
    burn = f"linproof burn --duration {math.ceil(log.campaign.duration)}s --out NEW"
    return f"{burn}, with the same load; then: linproof report {shlex.quote(log.folder)} NEW"
