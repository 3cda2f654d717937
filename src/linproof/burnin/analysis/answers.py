"""Wrong answers, and runs that gave none. Neither is ever averaged away."""

from collections import Counter
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from linproof.burnin.loads import Scope
from linproof.burnin.log import Log, blame_hosts
from linproof.burnin.records import Work
from linproof.cluster.records import AttributedFinding
from linproof.core.text import count_of
from linproof.core.units import format_seconds

_Place = tuple[tuple[str, ...], str | None]
_WIDENING = ((Scope.GPU, Scope.HOST), (Scope.NODE,), (Scope.PAIR, Scope.CLUSTER))
_OF_A_BOARD = "Pull the board, distrust what it has computed, and give the vendor this report."
_OF_A_HOST = "Take the node out of service, and test its memory and CPUs. The BMC's log may name a module."
_OF_A_GROUP = "No GPU was wrong alone, so suspect the links between them: linproof check --level extended"


def _fix(work: Work) -> str:
    return _OF_A_BOARD if work.gpu else _OF_A_HOST if work.load.scope is Scope.HOST else _OF_A_GROUP


def _blame(log: Log, work: Work, kind: str, evidence: str, fix: str) -> AttributedFinding:
    if work.gpu:
        blame = log.blame((work.hosts[0], work.gpu), kind, "fail", evidence, fix)
    else:
        blame = blame_hosts(work.hosts, kind, "fail", evidence, fix)
    return replace(blame, requirement=work.load.answers)


def _odd_digests(all_works: list[Work]) -> Iterator[tuple[Work, str]]:
    """Each unit has one vote for each digest that it gave, so one that errs alike every time is still outvoted."""
    groups: dict[tuple[str, str], list[Work]] = {}
    for work in all_works:
        if work.digest and work.numerics and not work.wrong:
            groups.setdefault((work.hardware, work.numerics), []).append(work)
    for works in groups.values():
        runs = Counter(work.digest for work in works)
        if len(runs) == 1:
            continue
        votes = Counter(digest for digest, *_ in {(work.digest, work.hosts, work.gpu) for work in works})
        is_one_unit = len({(work.hosts, work.gpu) for work in works}) == 1
        (right, most), (_, second) = (runs if is_one_unit else votes).most_common(2)
        for work in works:
            if most == second:
                yield work, f"one of {len(runs)} different answers to the same problem, of which none has a majority"
            elif work.digest != right:
                others = count_of(runs[right], "identical run")
                yield work, f"a different result from {others}, and still passed the residual check"


def _narrowed(works: list[Work]) -> tuple[str, ...] | None:
    """The one host that all these joint runs have in common."""
    common = set(works[0].hosts).intersection(*(work.hosts for work in works))
    return tuple(common) if len(common) == 1 else None


def _wrong_places(works: list[Work]) -> list[tuple[Work, str]]:
    """The first wrong run of each, and the evidence."""
    by_place: dict[_Place, list[tuple[Work, str]]] = {}
    for work, how in (*((work, work.wrong) for work in works if work.wrong), *_odd_digests(works)):
        by_place.setdefault((work.hosts, work.gpu), []).append((work, how))

    def told(found: list[tuple[Work, str]]) -> tuple[Work, str]:
        (work, how), times = found[0], f" That happened in {len(found):,} runs." if len(found) > 1 else ""
        return work, f"{work.load.label}, at {format_seconds(work.at)}, gave {how}.{times}"

    return list(map(told, by_place.values()))


def wrong_answers(log: Log) -> Iterator[AttributedFinding]:
    """What is wrong alone explains what is wrong in company, and has no vote there."""
    guilty: set[str] = set()
    for scopes in _WIDENING:
        works = [work for work in log.works if work.load.scope in scopes and guilty.isdisjoint(work.hosts)]
        wrong = _wrong_places(works)
        if len(wrong) > 1 and len(wrong[0][0].hosts) > 1 and (host := _narrowed([work for work, _ in wrong])):
            evidence = f"{wrong[0][1]} It is the only node of all {len(wrong)} groups that were wrong."
            yield _blame(log, replace(wrong[0][0], hosts=host), "silent-corruption", evidence, _OF_A_GROUP)
            return
        for work, evidence in wrong:
            guilty.update(work.hosts)
            yield _blame(log, work, "silent-corruption", evidence, _fix(work))


def failed_runs(log: Log, explained: Collection[str]) -> Iterator[AttributedFinding]:
    """Those of pairs are the network's to judge. A joint run with an `explained` host is passed over."""
    failed: dict[tuple[str, _Place], Work] = {}
    for work in log.works:
        if work.error and work.load.scope is not Scope.PAIR:
            failed.setdefault((work.load, (work.hosts, work.gpu)), work)
    for work in failed.values():
        if work.load.scope is not Scope.CLUSTER or not any(host in explained for host in work.hosts):
            evidence = f"{work.load.label} failed at {format_seconds(work.at)}: {work.error}"
            fix = "If only this one fails, suspect its hardware: linproof check --level extended"
            yield _blame(log, work, "run-failed", evidence, fix)
