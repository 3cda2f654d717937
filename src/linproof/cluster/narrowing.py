"""Halving a pool's nodes with a real collective, and the findings that come of it."""

from collections.abc import Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from linproof.cluster.coordinator import AgentPool, JointRun
from linproof.cluster.halving import Group, Narrowed, Trial, narrow
from linproof.cluster.records import AttributedFinding, hosts_finding
from linproof.core.finding import Severity
from linproof.core.text import count_of, name_hosts
from linproof.core.units import format_value
from linproof.workloads.collectives import Collective
from linproof.workloads.measurement import Measurement, OnMeasurement

# The requirement that no node holds up the others, and its text.
COLLECTIVE_SPEED, KEEPS_UP = "collective-speed", "no node slows or breaks its groups"
HALVING_FINDINGS = ("collective-slow", "collective-failed")
_NODE_FIX = "Check its ports, cables and NVLinks: linproof check --level extended. A burn measures each of its ports."
_PATH_FIX = "Check the switches and cables between them."


def narrow_in_pool(
    pool: AgentPool, hosts: Sequence[str], whole: Collective, on_trial: OnMeasurement, *, is_timed: bool
) -> tuple[Narrowed, list[AttributedFinding]]:
    """Run a collective of one size on ever smaller groups. `whole` has the ranks of all these hosts."""
    trials: dict[Group, Measurement] = {}
    order = {host: position for position, host in enumerate(hosts)}

    def on_measurement(group: Group, made: Measurement) -> None:
        trials[group] = made
        on_trial(made)

    def run_of(group: Group) -> JointRun:
        workload = replace(whole, ranks=whole.ranks // len(hosts) * len(group))
        return JointRun(tuple(sorted(group, key=order.__getitem__)), workload, partial(on_measurement, group))

    def run_round(groups: list[Group]) -> list[float]:
        for group in groups:
            trials.pop(group, None)
        pool.run_together([run_of(group) for group in groups if pool.are_whole(group)])
        return [made.value or 0 if (made := trials.get(group)) and not made.has_failed else 0 for group in groups]

    def outcome(trial: Trial) -> str:
        what = f"The {whole.name} of {count_of(len(trial.hosts), 'node')}"
        if trial.rate:
            rate, usual = (format_value(each, whole.unit) for each in (trial.rate, trial.usual))
            return f"{what} gave {rate}, where good groups give {usual}."
        made = trials.get(trial.hosts) or Measurement(whole.name, error="It gave no result.")
        return f"{what} gave {made.wrong}." if made.wrong else f"{what} failed: {made.error}"

    def finding(hosts: Group, trial: Trial, severity: Severity, more: str, fix: str) -> AttributedFinding:
        kind = HALVING_FINDINGS[not trial.rate]
        return hosts_finding(hosts, kind, severity, f"{outcome(trial)} {more}", fix, COLLECTIVE_SPEED)

    def findings() -> Iterator[AttributedFinding]:
        for host, trial in narrowed.culprits.items():
            partners = name_hosts([other for other in trial.hosts if other != host])
            more = f"Its partners ({partners}) do well without it, and it was as bad with other partners."
            yield finding((host,), trial, "fail", more, _NODE_FIX)
        for is_slow in (False, True):
            if left := [trial for trial in narrowed.unexplained if bool(trial.rate) == is_slow]:
                more = f"The same goes for {count_of(len(left) - 1, 'other group')}. " if left[1:] else ""
                named = tuple(sorted({host for trial in left for host in trial.hosts}, key=order.__getitem__))
                # Groups that span more switches may be slower by design.
                severity: Severity = "warn" if is_slow else "fail"
                yield finding(named, left[0], severity, f"{more}It is not narrowed to one node.", _PATH_FIX)

    narrowed = narrow(hosts, run_round, is_timed=is_timed)
    # A node that has failed meanwhile has a finding of its own.
    return narrowed, [each for each in findings() if pool.are_whole(each.hosts)]
