"""Wrong answers, and runs that gave no answer. A single one is a failure."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from linproof.burnin.analysis.digests import Digests
from linproof.burnin.loads import Load, Scope
from linproof.burnin.log import Log, grouped
from linproof.burnin.records import StoredRun
from linproof.burnin.runs import Runs
from linproof.cluster.records import AttributedFinding, hosts_finding
from linproof.core.units import format_seconds

_NARROWEST_FIRST = ((Scope.GPU, Scope.HOST), (Scope.NODE,), (Scope.PAIR, Scope.CLUSTER))
BOARD_FIX = "Pull the board, distrust what it has computed, and give the vendor this report."
_HOST_FIX = "Take the node out of service, and test its memory and CPUs. The BMC's log may name a module."
_GROUP_FIX = "No GPU was wrong alone, so suspect the links between them: linproof check --level extended"


def _failure(log: Log, run: StoredRun, kind: str, evidence: str, fix: str) -> AttributedFinding:
    if run.gpu:
        return log.unit_finding((run.hosts[0], run.gpu), kind, "fail", evidence, fix, run.load.answers)
    return hosts_finding(run.hosts, kind, "fail", evidence, fix, run.load.answers)


def _first_wrong_runs(log: Log, series: list[Runs]) -> Iterator[tuple[StoredRun, str]]:
    """Yield the first wrong run of each GPU, node or group of nodes, and the evidence. HPL-MxP has its own."""
    digests = Digests(log.runs, series)
    wrong = filter(None, map(digests.wrong_runs, series))
    for found in grouped(wrong, lambda runs: (runs.hosts, runs.gpu, runs.load.is_mixed)).values():
        run, count = min((runs[0] for runs in found), key=lambda run: run.at), sum(map(len, found))
        times = f" That happened in {count:,} runs." if count > 1 else ""
        yield run, f"{run.load.label}, at {format_seconds(run.at)}, gave {digests.what_it_gave(run)}.{times}"


def wrong_answers(log: Log, wrong_in_benchmarks: Collection[str]) -> Iterator[AttributedFinding]:
    """Yield the findings from the narrowest scope up. A host that is wrong alone is left out of wider scopes."""
    faulty: set[str] = set()
    for scopes in _NARROWEST_FIRST:
        loads = (load for load in Load if load.scope in scopes and not load.is_benchmark)
        series = [runs for runs in log.runs.series(loads) if faulty.isdisjoint(runs.hosts)]
        faulty.update(wrong_in_benchmarks)
        wrong = sorted(_first_wrong_runs(log, series), key=lambda each: each[0].at)
        common = set.intersection(*(set(run.hosts) for run, _ in wrong)) if wrong[1:] else set()
        if len(common) == 1 and len(wrong[0][0].hosts) > 1:
            evidence = f"{wrong[0][1]} It is the only node that was in all {len(wrong)} wrong groups."
            yield _failure(log, replace(wrong[0][0], hosts=tuple(common)), "silent-corruption", evidence, _GROUP_FIX)
            return
        for run, evidence in wrong:
            faulty.update(run.hosts)
            fix = BOARD_FIX if run.gpu else _HOST_FIX if run.load.scope is Scope.HOST else _GROUP_FIX
            yield _failure(log, run, "silent-corruption", evidence, fix)


def failed_runs(log: Log, explained: Collection[str]) -> Iterator[AttributedFinding]:
    """Yield a finding for each failed load, but not for pairs (see `network`) or a cluster with an `explained` host."""
    loads = {kind.load for kind in log.runs.kinds if kind.error and not kind.load.is_benchmark} - {Load.LINK, Load.PAIR}
    failed = filter(None, (runs.first_failed() for runs in log.runs.series(loads)))
    for run, *_ in grouped(failed, lambda run: (run.load, run.hosts, run.gpu)).values():
        if run.load.scope is not Scope.CLUSTER or not any(host in explained for host in run.hosts):
            evidence = f"{run.load.label} failed at {format_seconds(run.at)}: {run.error}"
            fix = "If only this one fails, suspect its hardware: linproof check --level extended"
            yield _failure(log, run, "run-failed", evidence, fix)
