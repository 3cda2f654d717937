"""What is slow or fails only between nodes, narrowed to one node and port by who else it was paired with."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from linproof.burnin.analysis.floors import FABRIC_FIX, below_floor, expectation_of
from linproof.burnin.analysis.outcomes import (
    Asked,
    Found,
    Judged,
    Suspect,
    breaking,
    is_switched_off,
    linpack_command,
    only,
    resume_command,
)
from linproof.burnin.analysis.outliers import level, spread
from linproof.burnin.analysis.peers import SHORTEST_SECONDS
from linproof.burnin.loads import Load
from linproof.burnin.log import Log, blame_hosts
from linproof.burnin.records import Work
from linproof.cluster.records import AttributedFinding
from linproof.core.finding import Severity
from linproof.core.text import count_of, name_hosts
from linproof.policy.floors import port_floor
from linproof.policy.requirement import WORST_FIRST, Status
from linproof.policy.site import Floor, over_default, stated

# Pairs differ more than GPUs do, by their places in the fabric.
_GAPS = {Load.LINK: 0.2, Load.PAIR: 0.12}
_SIGMAS = 4
_PORT_FIX = "Reseat or replace its cable, try another port of the switch, and check the adapter's PCIe link."
_PATH_FIX = "Check the switches and cables between them."
# A host, and one of its ports.
_End = tuple[str, str | None]


class _Pairing(NamedTuple):
    hosts: tuple[str, ...]
    port: str | None
    runs: list[Work]
    # 0 if a run failed.
    rate: float

    @property
    def ends(self) -> list[_End]:
        return [(host, self.port) for host in self.hosts]

    def told(self, typical: float) -> str:
        return f"{self.runs[0].load.label}{f' on {self.port}' if self.port else ''} {self.outcome(typical)}"

    def outcome(self, typical: float) -> str:
        if error := next((run.error for run in self.runs if run.error), None):
            return f"failed: {error}"
        load = self.runs[0].load
        return f"gave {load.format_rate(self.rate)}, where sound pairs give {load.format_rate(typical)}."


def _kind_of(log: Log, work: Work) -> object:
    """A solve that failed may not have said on what it ran."""
    if work.load is Load.LINK:
        return work.hardware
    checkup = log.first.get(work.hosts[0])
    return work.n, checkup and (checkup.machine.cpu_model, *sorted(gpu.name or "" for gpu in checkup.gpus))


def _groups(log: Log, load: Load, explained: Collection[str]) -> Iterator[list[_Pairing]]:
    runs: dict[tuple[tuple[str, ...], str | None], list[Work]] = {}
    for work in log.works:
        if work.load == load and (work.is_good or work.error) and not any(host in explained for host in work.hosts):
            runs.setdefault((work.hosts, work.port), []).append(work)
    groups: dict[object, list[_Pairing]] = {}
    for (hosts, port), works in runs.items():
        rate = 0 if any(work.error for work in works) else level([work.rate or 0 for work in works])
        groups.setdefault(_kind_of(log, works[0]), []).append(_Pairing(hosts, port, works, rate))
    return iter(groups.values())


def _gigabytes(rate: float) -> str:
    return Load.LINK.format_rate(rate)


def _stated_floor(log: Log, host: str) -> Floor | None:
    floor = log.campaign.policy.for_host(host).link_bandwidth
    return None if is_switched_off(log, host, Load.LINK.floor) else stated(floor)


def _floor(log: Log, host: str, sample: Work) -> Floor | None:
    if sample.load is not Load.LINK or is_switched_off(log, host, Load.LINK.floor):
        return None
    return over_default(_stated_floor(log, host), port_floor(sample.nominal_rate))


def _of_ends(
    log: Log, pairings: list[_Pairing], least: float, culprits: Collection[_End], doubted: Collection[_End]
) -> Iterator[Found]:
    """The outcome of each port, by its best partner. The policy's floor holds for every partner that is no culprit."""
    sample, rates = pairings[0].runs[0], dict[_End, list[float]]()
    for each in pairings:
        for end, other in (each.ends, each.ends[::-1]):
            rates.setdefault(end, []).extend([each.rate] if other not in culprits or end in culprits else ())
    lows: dict[Severity, dict[_End, tuple[float, float]]] = {}
    for end, own in rates.items():
        unit, floor = (end[0], None), _floor(log, end[0], sample)
        is_stated = bool(floor and _stated_floor(log, end[0]))
        asked = Asked(sample.load.floor, floor.words(_gigabytes) if floor else "near that of sound pairs", is_stated)
        rate = (min if is_stated else max)(own, default=0)
        low, measured = floor.missed_by(rate) if floor and own else None, sample.load.format_rate(rate)
        status: Status = "failed" if low and low[0] == "fail" else "met"
        evidence = (
            f"From its {'worst sound' if is_stated else 'best'} partner{f', on port {end[1]}' if end[1] else ''}."
        )
        judged = asked.judged(log, unit, status, measured, evidence, rate)
        if status == "met" and (end in doubted or not own):
            judged = asked.not_shown(log, unit, "It did well with no partner, and needs another.", resume_command(log))
        yield Judged(unit, judged.outcome, rate, least)
        if low and rate and end not in culprits:
            lows.setdefault(low[0], {})[end] = rate, low[1]
    for severity, found in lows.items():
        if 2 * len(found) > len(rates):
            rate, missed = sorted(found.values())[len(found) // 2]
            evidence = (
                f"{Load.LINK.label} ({sample.hardware}) gave {_gigabytes(rate)} on {count_of(len(found), 'port')}"
            )
            yield blame_hosts(
                (), "fabric-slow", severity, f"{evidence}, below the floor of {_gigabytes(missed)}.", FABRIC_FIX
            )
            continue
        for (host, port), (rate, missed) in found.items():
            evidence = f"Port {port or 'of the default route'} carried {_gigabytes(rate)}"
            evidence += f", below the floor of {_gigabytes(missed)}."
            yield blame_hosts((host,), "bad-link", severity, evidence, _PORT_FIX)


def _judge_group(log: Log, pairings: list[_Pairing]) -> Iterator[Found]:
    sample = max(pairings, key=lambda each: each.rate).runs[0]
    title, rates = sample.load.label, sorted(each.rate for each in pairings if each.rate)
    hosts = tuple(dict.fromkeys(host for each in pairings for host in each.hosts))
    if not rates:
        evidence = f"{title}, for every pair, {pairings[0].outcome(0)}"
        yield from breaking(sample.load.answers, [blame_hosts(hosts, "run-failed", "fail", evidence, FABRIC_FIX)])
        return
    # Of four nodes, one bad one spoils half of all pairs: so the upper quartile is what is typical.
    typical = rates[round(0.75 * (len(rates) - 1))]
    is_timed = sample.seconds >= SHORTEST_SECONDS and not log.share_a_machine(hosts)
    gap = min(max(_GAPS[sample.load], _SIGMAS * spread(rates[len(rates) // 2 :])), 0.5)
    bad = [each for each in pairings if each.rate <= (typical * (1 - gap) if is_timed else 0)]
    sound = {end for each in pairings if each.rate > (typical * (1 - gap / 2) if is_timed else 0) for end in each.ends}

    def broken_by(pairing: _Pairing) -> str:
        return sample.load.floor if pairing.rate else sample.load.answers

    witnesses: dict[_End, list[_Pairing]] = {}
    for each in bad:
        for end, other in (each.ends, each.ends[::-1]):
            if end not in sound and other in sound:
                witnesses.setdefault(end, []).append(each)
    culprits = {end: found for end, found in witnesses.items() if len(found) > 1}
    for (host, _), found in culprits.items():
        partners = name_hosts([other for each in found for other in each.hosts if other != host])
        evidence = found[0].told(typical)
        evidence += f" So it was with {count_of(len(found), 'partner')} ({partners}), which do well with others."
        yield from breaking(broken_by(found[0]), [blame_hosts((host,), "bad-link", "fail", evidence, _PORT_FIX)])
    in_doubt: set[_End] = set()
    for each in (each for each in bad if not any(end in culprits for end in each.ends)):
        doubted = [end for end in each.ends if end not in sound]
        in_doubt.update(doubted)
        yield from (Suspect(Load.PAIR, host) for host, _ in doubted)
        # With two nodes there is nobody else to pair with, and only a repeat can confirm it.
        is_sure = not each.rate or (len(doubted) == 2 and len({run.rerun for run in each.runs}) == 2)
        evidence, fix = f"{each.told(typical)} It is not narrowed to one node.", _PORT_FIX if doubted else _PATH_FIX
        yield from breaking(
            broken_by(each), [blame_hosts(each.hosts, "bad-link", "fail" if is_sure else "warn", evidence, fix)]
        )

    if is_timed:
        yield from breaking(sample.load.floor, _of_ends(log, pairings, typical * (1 - gap), culprits, in_doubt))
        if low := below_floor(typical, expectation_of(log, sample)):
            evidence = f"{title} gave {Load.PAIR.format_rate(typical)}, {low[1]}."
            yield from breaking(Load.PAIR.floor, [blame_hosts((), "fabric-slow", low[0], evidence, FABRIC_FIX)])


def _worst_of_each_node(found: list[Judged]) -> Iterator[Judged]:
    """A node's outcome is that of its worst port."""
    order = sorted(found, key=lambda each: (WORST_FIRST.index(each.outcome.status), each.rate or 0), reverse=True)
    return iter({each.key: each for each in order}.values())


def bad_links(log: Log, slow_alone: Collection[str], is_fleet_slow: bool) -> Iterator[Found]:
    """A node that is `slow_alone` is slow in any pair, and that says nothing of the network."""
    for host in log.campaign.hosts:
        if floor := _stated_floor(log, host):
            reason = "No link between it and a like node on another machine was measured."
            command = f"With two or more like nodes: {linpack_command(log)}"
            yield Asked(Load.LINK.floor, floor.words(_gigabytes), by_policy=True).not_shown(
                log, (host, None), reason, command
            )
    explained = set(slow_alone)
    for load in (Load.LINK, Load.PAIR):
        groups = _groups(log, load, explained if load is Load.PAIR else ())
        found = [each for group in groups for each in _judge_group(log, group)]
        yield from _worst_of_each_node(only(Judged, found))
        yield from only(Suspect, found)
        for blame in only(AttributedFinding, found):
            if blame.finding.severity == "fail":
                explained.update(blame.hosts)
            if blame.hosts or load is Load.LINK or not is_fleet_slow:
                yield blame
