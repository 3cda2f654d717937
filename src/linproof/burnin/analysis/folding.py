"""Making one finding of a fault that shows in several loads."""

from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from linproof.backends.comm.collective import OPERATIONS
from linproof.burnin.analysis.outcomes import LOAD_OF, NODE_SCALING, Key
from linproof.burnin.loads import Load
from linproof.burnin.log import Log, grouped
from linproof.cluster.narrowing import HALVING_FINDINGS
from linproof.cluster.records import AttributedFinding
from linproof.core.text import name_hosts

SLOW_GPU_FINDINGS = ("gemm-low", "memory-bandwidth-low")
SLOW_LINK_FINDINGS = ("bad-link", "peer-bandwidth-low", *(f"{name}-low" for name in OPERATIONS))
_SLOW = ("slow-unit", "slow-by-setting", "cooling", "unsteady", "fleet-slow", *SLOW_GPU_FINDINGS)
# If a node has at least this many GPUs and all are slow, the fault is the node's.
_LEAST_OF_A_NODE = 3
_NODE_FIX = "Look for what its GPUs share: the node's cooling, power supplies, BIOS profile and driver."

Broken = dict[AttributedFinding, list[Key]]


def _fault_of(log: Log, item: AttributedFinding) -> Hashable:
    """Return a key that is equal for the findings of one fault of one part."""
    kind, where, load = item.finding.id, (frozenset(item.hosts), item.gpu), LOAD_OF.get(item.requirement)
    if kind in _SLOW and item.hosts:
        # On a node with GPUs, its CPUs and the links between its GPUs are other parts.
        return "slow", *where, load if load in (Load.CPU, Load.NODE) and log.gpus_of(item.hosts[0]) else None
    if kind == "rates-not-judged":
        return kind, item.finding.fix
    return (kind, *where) if kind in ("silent-corruption", "run-failed", "gpu-shared") else (item.finding, *where)


def _is_failure(item: AttributedFinding) -> bool:
    return item.finding.severity == "fail"


def _merged(items: Sequence[AttributedFinding]) -> AttributedFinding:
    """Return the first of the most severe findings, with a mention of the others."""
    first = min(items, key=lambda each: not _is_failure(each))
    others = [each for each in items if each.finding != first.finding]
    if not others:
        return first
    if first.finding.id in ("silent-corruption", "rates-not-judged"):
        # Each wrong answer has its own precision and seed.
        more = " ".join(dict.fromkeys(each.finding.evidence for each in others))
    else:
        names = dict.fromkeys(each.requirement for each in others if each.requirement != first.requirement)
        more = f"It also shows in {name_hosts(list(names))}." if names else ""
    return replace(first, finding=replace(first.finding, evidence=f"{first.finding.evidence} {more}".rstrip()))


def _of_whole_node(log: Log, items: Sequence[AttributedFinding]) -> AttributedFinding:
    merged, host = _merged(items), items[0].hosts[0]
    if not (gpu := log.gpu((host, merged.gpu))):
        return merged
    finding = merged.finding
    evidence = f"All its {len(log.gpus_of(host))} GPUs are slow. On GPU {gpu.index}: {finding.evidence}"
    fix = _NODE_FIX if finding.id not in ("slow-by-setting", "cooling") else finding.fix.replace(f" -i {gpu.key}", "")
    return replace(merged, finding=replace(finding, subject=host, evidence=evidence, fix=fix), gpu=None)


def _explained_by(item: AttributedFinding, failures: Sequence[AttributedFinding]) -> AttributedFinding | None:
    """Return a narrower failure that explains a finding about a node's links, a collective or a whole node."""
    load, hosts = LOAD_OF.get(item.requirement), set(item.hosts)
    inside = (each for each in failures if len(each.hosts) == 1 and each.hosts[0] in hosts)
    if item.finding.id in HALVING_FINDINGS:
        causes = [each for each in inside if each.finding.id in SLOW_LINK_FINDINGS and len(hosts) == 1]
    elif load is Load.COLLECTIVES:
        causes = [each for each in failures if each.finding.id in HALVING_FINDINGS and hosts.issuperset(each.hosts)]
    elif item.requirement in (Load.NODE.speed(), NODE_SCALING):
        within = (each for each in failures if each.finding.id in SLOW_LINK_FINDINGS[1:])
        causes = [
            each for each in within if LOAD_OF[each.requirement] is not Load.COLLECTIVES and hosts <= {*each.hosts}
        ]
    elif item.finding.id in SLOW_GPU_FINDINGS and not item.gpu and len(hosts) == 1:
        causes = [each for each in inside if each.gpu and each.finding.id in _SLOW]
    else:
        causes = []
    return next(iter(causes), None)


def folded(log: Log, findings: Sequence[AttributedFinding], broken: Broken) -> tuple[list[AttributedFinding], Broken]:
    """Return one finding for each fault, and the outcomes that each failure among them has broken."""
    failures = list(filter(_is_failure, findings))
    slow = grouped((each for each in failures if each.gpu and each.finding.id in _SLOW), lambda each: each.hosts[0])
    all_slow = {
        host
        for host, own in slow.items()
        if len({each.gpu for each in own}) >= max(len(log.gpus_of(host)), _LEAST_OF_A_NODE)
    }
    # A collective may be explained by a halved node, and that node by one of its links.
    causes = {each: cause for each in findings if not each.gpu and (cause := _explained_by(each, failures))}

    def fault_of(item: AttributedFinding) -> Hashable:
        while item in causes:
            item = causes[item]
        is_of_node = item.gpu and item.finding.id in _SLOW and item.hosts[0] in all_slow
        return _fault_of(log, replace(item, gpu=None) if is_of_node else item)

    kept, still_broken = [], Broken()
    for items in grouped(sorted(findings, key=causes.__contains__), fault_of).values():
        one = _of_whole_node(log, items) if len({each.gpu for each in items} - {None}) > 1 else _merged(items)
        kept.append(one)
        if _is_failure(one):
            still_broken[one] = list(dict.fromkeys(key for each in items for key in broken.get(each, ())))
    return kept, still_broken
