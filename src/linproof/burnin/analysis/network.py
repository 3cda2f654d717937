"""Faults that appear only between nodes. Comparing a node's partners narrows them to one node and port."""

from collections.abc import Collection, Iterable, Iterator
from functools import partial
from operator import attrgetter
from typing import NamedTuple, Self

from msgspec.structs import replace

from linproof.burnin.analysis.floors import FABRIC_FIX, below_floor, expectation_of
from linproof.burnin.analysis.outcomes import Asked, Found, Judged, Suspect, command_for, only
from linproof.burnin.analysis.outliers import level, spread
from linproof.burnin.analysis.peers import SHORTEST_SECONDS
from linproof.burnin.loads import Load
from linproof.burnin.log import Log, grouped
from linproof.burnin.records import StoredRun
from linproof.burnin.runs import Runs, is_rerun
from linproof.cluster.records import AttributedFinding, hosts_finding
from linproof.core.finding import Severity
from linproof.core.text import count_of, name_hosts
from linproof.policy.references import port_floor
from linproof.policy.requirement import WORST_FIRST, Status
from linproof.policy.site import Floor, over_default, stated

# Pairs differ more than GPUs do, by their places in the fabric.
_GAPS = {Load.LINK: 0.2, Load.PAIR: 0.12}
_SIGMAS = 4
_PORT_FIX = "Reseat or replace its cable, try another port of the switch, and check the adapter's PCIe link."
_PATH_FIX = "Check the switches and cables between them."
# A host, and one of its ports.
_End = tuple[str, str | None]
_gigabytes = Load.LINK.format_rate


class _Pairing(NamedTuple):
    """The runs of one pair of nodes on one port that were good, or that failed."""

    hosts: tuple[str, ...]
    port: str | None
    # What the first of them shares with like runs, when it ended, and how long it took.
    kind: StoredRun
    at: float
    seconds: float
    error: str | None
    # 0 if a run failed.
    rate: float
    # Whether it has run in a round, and again as a suspect.
    is_repeated: bool

    @classmethod
    def of(cls, runs: Runs) -> Self:
        first, failed = runs[0], runs.first_failed()
        kind, rate, is_repeated = runs.table.kinds[runs.kinds.item(0)], first.rate or 0, False
        # In a large fleet, nearly every pair has had a single run.
        if len(runs) > 1 and not failed:
            rate, is_repeated = level(runs.rates), len(set(runs.each(is_rerun).tolist())) == 2
        error = failed.error if failed else None
        return cls(first.hosts, first.port, kind, first.at, first.seconds, error, 0 if error else rate, is_repeated)

    @property
    def sample(self) -> StoredRun:
        return replace(self.kind, hosts=self.hosts, seconds=self.seconds)

    @property
    def ends(self) -> list[_End]:
        return [(host, self.port) for host in self.hosts]

    @property
    def requirement(self) -> str:
        """The requirement that this pair breaks if it is bad."""
        return self.kind.load.floor if self.rate else self.kind.load.answers

    def describe(self, typical: float) -> str:
        return f"{self.kind.load.label}{f' on {self.port}' if self.port else ''} {self.outcome(typical)}"

    def outcome(self, typical: float) -> str:
        if self.error:
            return f"failed: {self.error}"
        load = self.kind.load
        return f"gave {load.format_rate(self.rate)}, where good pairs give {load.format_rate(typical)}."


def _group_of(log: Log, pairing: _Pairing) -> object:
    """Return a key that is equal for comparable runs. A solve that failed may not have named its hardware."""
    if pairing.kind.load is Load.LINK:
        return pairing.kind.hardware
    checkup = log.first.get(pairing.hosts[0])
    return pairing.kind.n, checkup and (checkup.machine.cpu_model, *sorted(gpu.name or "" for gpu in checkup.gpus))


def _groups(log: Log, load: Load, explained: Collection[str]) -> Iterable[list[_Pairing]]:
    series = (runs for runs in log.runs.series([load]) if not any(host in explained for host in runs.hosts))
    pairings = sorted(
        map(_Pairing.of, filter(None, (runs.good(or_failed=True) for runs in series))), key=attrgetter("at")
    )
    # A pair that has failed on a port has failed there, whatever its other runs gave.
    failed = {(each.hosts, each.port): each for each in reversed(pairings) if each.error}
    counted = (each for each in pairings if failed.get((each.hosts, each.port), each) is each)
    return grouped(counted, partial(_group_of, log)).values()


def _stated_floor(log: Log, host: str) -> Floor | None:
    floor = log.campaign.policy.for_host(host).link_bandwidth
    return None if log.skips(host, Load.LINK.floor) else stated(floor)


def _floor(log: Log, host: str, sample: StoredRun) -> Floor | None:
    if sample.load is not Load.LINK or log.skips(host, Load.LINK.floor):
        return None
    return over_default(_stated_floor(log, host), port_floor(sample.nominal_rate))


def _on_port(port: str | None) -> str:
    if port == "":
        return ", on the default route. That shows nothing about any one port"
    return f", on port {port}" if port else ""


def _judge_ports(
    log: Log, pairings: list[_Pairing], least: float, culprits: Collection[_End], doubted: Collection[_End]
) -> Iterator[Found]:
    """Judge each port by its best partner. A floor of the policy must hold with every partner that is not faulty."""
    sample, rates = pairings[0].sample, dict[_End, list[float]]()
    for each in pairings:
        for end, other in (each.ends, each.ends[::-1]):
            rates.setdefault(end, []).extend([each.rate] if other not in culprits or end in culprits else ())
    lows: dict[Severity, dict[_End, tuple[float, float]]] = {}
    for end, own in rates.items():
        unit, floor = (end[0], None), _floor(log, end[0], sample)
        is_stated = bool(floor and _stated_floor(log, end[0]))
        required = floor.words(_gigabytes) if floor else "near that of good pairs"
        asked = Asked(log, sample.load.floor, required, is_stated)
        rate = (min if is_stated else max)(own, default=0)
        low, measured = floor.missed_by(rate) if floor and own else None, sample.load.format_rate(rate)
        # Until a bad pair is narrowed to one node, its low rate may be the partner's fault.
        low = None if end in doubted else low
        status: Status = "failed" if low and low[0] == "fail" else "met"
        evidence = f"From its {'worst good' if is_stated else 'best'} partner{_on_port(end[1])}."
        judged = asked.judged(unit, status, measured, evidence, rate)
        if status == "met" and (end in doubted or not own):
            judged = asked.not_shown(unit, "It has had no good run with a partner, and needs another partner.")
        yield Judged(unit, judged.outcome, rate, least)
        if low and rate and end not in culprits:
            lows.setdefault(low[0], {})[end] = rate, low[1]
    for severity, found in lows.items():
        if 2 * len(found) > len(rates):
            rate, missed = sorted(found.values())[len(found) // 2]
            evidence = f"{Load.LINK.label} ({sample.hardware}) gave {_gigabytes(rate)}"
            evidence += f" on {count_of(len(found), 'port')}, below the floor of {_gigabytes(missed)}."
            yield hosts_finding((), "fabric-slow", severity, evidence, FABRIC_FIX, asked.name)
            continue
        for (host, port), (rate, missed) in found.items():
            evidence = f"Port {port or 'of the default route'} carried {_gigabytes(rate)}"
            evidence += f", below the floor of {_gigabytes(missed)}."
            yield hosts_finding((host,), "bad-link", severity, evidence, _PORT_FIX, asked.name)


def _judge_group(log: Log, pairings: list[_Pairing]) -> Iterator[Found]:
    sample = max(pairings, key=lambda each: each.rate).sample
    title, rates = sample.load.label, sorted(each.rate for each in pairings if each.rate)
    hosts = tuple(dict.fromkeys(host for each in pairings for host in each.hosts))
    if not rates:
        evidence = f"{title}, for every pair, {pairings[0].outcome(0)}"
        yield hosts_finding(hosts, "run-failed", "fail", evidence, FABRIC_FIX, sample.load.answers)
        return
    # Among four nodes, one bad node slows half of all pairs. So the typical rate is the upper quartile.
    typical = rates[round(0.75 * (len(rates) - 1))]
    is_timed = sample.seconds >= SHORTEST_SECONDS and not log.share_a_machine(hosts)
    gap = min(max(_GAPS[sample.load], _SIGMAS * spread(rates[len(rates) // 2 :])), 0.5)
    bad = [each for each in pairings if each.rate <= (typical * (1 - gap) if is_timed else 0)]
    good = {end for each in pairings if each.rate > (typical * (1 - gap / 2) if is_timed else 0) for end in each.ends}
    bad_pairings: dict[_End, list[_Pairing]] = {}
    for each in bad:
        for end, other in (each.ends, each.ends[::-1]):
            if end not in good and other in good:
                bad_pairings.setdefault(end, []).append(each)
    culprits = {end: found for end, found in bad_pairings.items() if len(found) > 1}
    for (host, _), found in culprits.items():
        partners = name_hosts([other for each in found for other in each.hosts if other != host])
        evidence = f"{found[0].describe(typical)} The same happened with {count_of(len(found), 'partner')}"
        evidence += f" ({partners}), which do well with others."
        yield hosts_finding((host,), "bad-link", "fail", evidence, _PORT_FIX, found[0].requirement)
    in_doubt: set[_End] = set()
    for each in (each for each in bad if not any(end in culprits for end in each.ends)):
        doubted = [end for end in each.ends if end not in good]
        in_doubt.update(doubted)
        yield from (Suspect(Load.PAIR, host) for host, _ in doubted)
        # With two nodes there is no other partner, and only a repeat can confirm it.
        is_sure = not each.rate or (len(doubted) == 2 and each.is_repeated)
        evidence, fix = f"{each.describe(typical)} It is not narrowed to one node.", _PORT_FIX if doubted else _PATH_FIX
        yield hosts_finding(each.hosts, "bad-link", "fail" if is_sure else "warn", evidence, fix, each.requirement)

    if is_timed:
        yield from _judge_ports(log, pairings, typical * (1 - gap), culprits, in_doubt)
        if low := below_floor(typical, expectation_of(log, sample)):
            evidence = f"{title} gave {Load.PAIR.format_rate(typical)}, {low[1]}."
            yield hosts_finding((), "fabric-slow", low[0], evidence, FABRIC_FIX, Load.PAIR.floor)


def bad_links(log: Log, slow_alone: Collection[str], is_fleet_slow: bool) -> Iterator[Found]:
    """Judge links and pairs. A node that is `slow_alone` is slow in any pair, so its pairs' solves are left out."""
    for host in log.campaign.hosts:
        if floor := _stated_floor(log, host):
            reason = "No link between it and a like node on another machine was measured."
            command = f"With two or more like nodes: {command_for(log, 'link')}"
            asked = Asked(log, Load.LINK.floor, floor.words(_gigabytes), by_policy=True)
            yield asked.not_shown((host, None), reason, command)
    explained = set(slow_alone)
    for load in (Load.LINK, Load.PAIR):
        groups = _groups(log, load, explained if load is Load.PAIR else ())
        found = [each for group in groups for each in _judge_group(log, group)]
        # A node has the outcome of its worst port.
        ports = only(Judged, found)
        ports.sort(key=lambda each: (WORST_FIRST.index(each.outcome.status), each.rate or 0), reverse=True)
        yield from {each.key: each for each in ports}.values()
        yield from only(Suspect, found)
        for item in only(AttributedFinding, found):
            if item.finding.severity == "fail":
                explained.update(item.hosts)
            if item.hosts or load is Load.LINK or not is_fleet_slow:
                yield item
