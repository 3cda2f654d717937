"""What is slow or fails only between nodes, narrowed to one node and port by who else it was paired with."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from linproof.fleet.log import Log, blame_hosts, format_load_rate
from linproof.fleet.records import LOAD_TITLES, Blame, Work
from linproof.fleet.verdicts.outliers import level, spread
from linproof.fleet.verdicts.peers import SHORTEST_SECONDS
from linproof.fleet.verdicts.speed import Suspect, below_floor, expectation_of
from linproof.records.notation import count_of, name_hosts

# Pairs differ more than GPUs do, by their places in the fabric.
_GAPS = {"link": 0.2, "pair": 0.12}
_SIGMAS = 4
_OF_NOMINAL = 0.5
_PORT_FIX = "Reseat or replace its cable, try another port of the switch, and check the adapter's PCIe link."
_PATH_FIX = "Check the switches and cables between them."
_FABRIC_FIX = "Check GPUDirect RDMA and ACS (linproof config), and the routes that NCCL_DEBUG=INFO shows."


class _Pairing(NamedTuple):
    hosts: tuple[str, ...]
    port: str | None
    runs: list[Work]
    # 0 if a run failed.
    rate: float

    @property
    def ends(self) -> list[tuple[str, str | None]]:
        return [(host, self.port) for host in self.hosts]

    def told(self, typical: float) -> str:
        return f"{LOAD_TITLES[self.runs[0].load]}{f' on {self.port}' if self.port else ''} {self.outcome(typical)}"

    def outcome(self, typical: float) -> str:
        if error := next((run.error for run in self.runs if run.error), None):
            return f"failed: {error}"
        load = self.runs[0].load
        return f"gave {format_load_rate(load, self.rate)}, where sound pairs give {format_load_rate(load, typical)}."


def _kind_of(log: Log, work: Work) -> object:
    """A solve that failed may not have said on what it ran."""
    if work.load == "link":
        return work.hardware
    checkup = log.first.get(work.hosts[0])
    return work.n, checkup and (checkup.machine.cpu_model, *sorted(gpu.name or "" for gpu in checkup.gpus))


def _groups(log: Log, load: str, explained: Collection[str]) -> Iterator[list[_Pairing]]:
    runs: dict[tuple[tuple[str, ...], str | None], list[Work]] = {}
    for work in log.works:
        if work.load == load and (work.is_good or work.error) and not any(host in explained for host in work.hosts):
            runs.setdefault((work.hosts, work.port), []).append(work)
    groups: dict[object, list[_Pairing]] = {}
    for (hosts, port), works in runs.items():
        rate = 0 if any(work.error for work in works) else level([work.rate or 0 for work in works])
        groups.setdefault(_kind_of(log, works[0]), []).append(_Pairing(hosts, port, works, rate))
    return iter(groups.values())


def _judge_group(log: Log, pairings: list[_Pairing]) -> Iterator[Blame | Suspect]:
    sample = max(pairings, key=lambda each: each.rate).runs[0]
    title, rates = LOAD_TITLES[sample.load], sorted(each.rate for each in pairings if each.rate)
    hosts = tuple(dict.fromkeys(host for each in pairings for host in each.hosts))
    if not rates:
        evidence = f"{title}, for every pair, {pairings[0].outcome(0)}"
        yield blame_hosts(hosts, "run-failed", "fail", evidence, _FABRIC_FIX)
        return
    # Of four nodes, one bad one spoils half of all pairs: so the upper quartile is what is typical.
    typical = rates[round(0.75 * (len(rates) - 1))]
    is_timed = sample.seconds >= SHORTEST_SECONDS and not log.share_a_machine(hosts)
    gap = min(max(_GAPS[sample.load], _SIGMAS * spread(rates[len(rates) // 2 :])), 0.5)
    bad = [each for each in pairings if each.rate <= (typical * (1 - gap) if is_timed else 0)]
    sound = {end for each in pairings if each.rate > (typical * (1 - gap / 2) if is_timed else 0) for end in each.ends}

    witnesses: dict[tuple[str, str | None], list[_Pairing]] = {}
    for each in bad:
        for end, other in (each.ends, each.ends[::-1]):
            if end not in sound and other in sound:
                witnesses.setdefault(end, []).append(each)
    culprits = {end: found for end, found in witnesses.items() if len(found) > 1}
    for (host, _), found in culprits.items():
        partners = name_hosts([other for each in found for other in each.hosts if other != host])
        evidence = found[0].told(typical)
        evidence += f" So it was with {count_of(len(found), 'partner')} ({partners}), which do well with others."
        yield blame_hosts((host,), "bad-link", "fail", evidence, _PORT_FIX)
    for each in (each for each in bad if not any(end in culprits for end in each.ends)):
        doubted = [host for host, port in each.ends if (host, port) not in sound]
        yield from (Suspect("pair", host) for host in doubted)
        # With two nodes there is nobody else to pair with, and only a repeat can confirm it.
        is_sure = not each.rate or (len(doubted) == 2 and len({run.rerun for run in each.runs}) == 2)
        evidence, fix = f"{each.told(typical)} It is not narrowed to one node.", _PORT_FIX if doubted else _PATH_FIX
        yield blame_hosts(each.hosts, "bad-link", "fail" if is_sure else "warn", evidence, fix)

    if sample.nominal_rate and typical < _OF_NOMINAL * sample.nominal_rate:
        evidence = f"{title} gave {typical:,.1f} GB/s for sound pairs, under half of {sample.hardware}."
        yield blame_hosts((), "fabric-slow", "warn", evidence, _FABRIC_FIX)
    elif is_timed and (low := below_floor(typical, expectation_of(log, sample))):
        yield blame_hosts(
            (), "fabric-slow", low[0], f"{title} gave {format_load_rate('pair', typical)}, {low[1]}.", _FABRIC_FIX
        )


def bad_links(log: Log, slow_alone: Collection[str], is_fleet_slow: bool) -> Iterator[Blame | Suspect]:
    """A node that is `slow_alone` is slow in any pair, and that says nothing of the network."""
    explained = set(slow_alone)
    for load in ("link", "pair"):
        for found in [
            each
            for group in _groups(log, load, explained if load == "pair" else ())
            for each in _judge_group(log, group)
        ]:
            if isinstance(found, Blame) and found.finding.severity == "fail":
                explained.update(found.hosts)
            if not (is_fleet_slow and load == "pair" and isinstance(found, Blame) and not found.hosts):
                yield found
    wholes: dict[tuple[str, ...], list[Work]] = {}
    for work in log.works:
        if work.load == "all" and work.is_good and explained.isdisjoint(work.hosts) and not is_fleet_slow:
            wholes.setdefault(work.hosts, []).append(work)
    for runs in wholes.values():
        rate = level([run.rate or 0 for run in runs])
        if runs[0].seconds >= SHORTEST_SECONDS and (low := below_floor(rate, expectation_of(log, runs[0]))):
            evidence = f"{LOAD_TITLES['all']} gave {format_load_rate('all', rate)}, {low[1]}."
            yield blame_hosts((), "fabric-slow", low[0], evidence, _FABRIC_FIX)
