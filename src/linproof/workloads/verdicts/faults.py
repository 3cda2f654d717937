"""Explaining bad measurements by the fewest faults: of a link, a GPU, a node, or all nodes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from linproof.core.finding import Finding, Severity
from linproof.core.text import count_of, name_hosts
from linproof.core.units import format_cpus
from linproof.hardware.nvidia.xids import REPLACE
from linproof.workloads.measurement import Measurement
from linproof.workloads.peer_bandwidth import BOTH_WAYS, PeerBandwidth
from linproof.workloads.registry import WORKLOADS
from linproof.workloads.verdicts.records import Fault, Kind, Node, Verdict

# A GPU explains its row or column of the matrix if this share of it is bad. More bad links than this are the node's.
_SHARE_OF_A_LINE, _MOST_LINKS = 0.75, 3
_FIXES: dict[Kind, str] = {
    "stuck": "Drain and reboot the node.",
    "error": "If `nvidia-smi` and other CUDA programs fail too, reset the GPU. If not, check linproof's CUDA packages.",
}
_COLLECTIVE_FIX = "Look for Xids and network errors on these nodes (dmesg). NCCL_DEBUG=INFO shows NCCL's reason."
_SHARED_FIX = "Take it out of service, and test its memory and its PCIe or NVLink switches."


class _Culprit(NamedTuple):
    kind: Kind
    hosts: tuple[str, ...]
    # One GPU, the two ends of a link, or none for whole nodes.
    gpus: tuple[str, ...] = ()


def _is_majority(count: int, total: int) -> bool:
    return count > 1 and 2 * count > total


def _lines_of(made: Measurement) -> list[tuple[str, str]]:
    """Return the row and the column of the matrix that hold a copy between two GPUs."""
    names = (BOTH_WAYS, BOTH_WAYS) if made.variant == BOTH_WAYS else ("row", "column")
    return list(zip(made.gpus, names, strict=True))


def _in_matrix(bad: Sequence[Measurement], tested: Sequence[Measurement]) -> list[tuple[str, ...]]:
    """Return the GPU or the link that explains each bad copy between two GPUs, or none if the node does."""
    lengths, wrong = (Counter(line for made in each for line in _lines_of(made)) for each in (tested, bad))
    gpus = {line[0] for line, count in wrong.items() if count > 1 and count >= _SHARE_OF_A_LINE * lengths[line]}
    found = [next(((key,) for key in made.gpus if key in gpus), tuple(sorted(made.gpus))) for made in bad]
    if _is_majority(len(gpus), len({key for key, _ in lengths})):
        return [()] * len(bad)
    are_many = len({each for each in found if each[1:]}) > _MOST_LINKS
    return [() if each[1:] and are_many else each for each in found]


def _on_one_node(kind: Kind, bad: Sequence[Measurement], tested: Sequence[Measurement]) -> list[tuple[str, ...]]:
    """Return the GPUs that explain each bad measurement of one test."""
    workload = WORKLOADS[bad[0].test]
    if workload.is_collective:
        return [()] * len(bad)
    if all(len(made.gpus) == 2 for made in tested):
        return _in_matrix(bad, tested)
    # Each board that computes wrongly is named, unless the data has gone through hardware that they share.
    can_be_shared = kind != "wrong" or workload.takes_turns
    is_shared = can_be_shared and _is_majority(*(len({made.gpus for made in each}) for each in (bad, tested)))
    return [() if is_shared else made.gpus[:1] for made in bad]


def _first_culprits(verdicts: Sequence[Verdict]) -> Iterator[tuple[int, _Culprit]]:
    """Yield the number of each bad measurement and its culprit, as its own test alone shows that."""
    tested, bad = defaultdict(list), defaultdict(list)
    for number, (made, _, _, trouble, _) in enumerate(verdicts):
        if not made.skipped:
            tested[made.hosts, made.test].append(made)
        if trouble:
            bad[made.hosts, made.test, trouble.kind].append(number)
    for (hosts, test, kind), numbers in bad.items():
        found = _on_one_node(kind, [verdicts[number].made for number in numbers], tested[hosts, test])
        yield from ((number, _Culprit(kind, hosts, gpus)) for number, gpus in zip(numbers, found, strict=True))


def _with_collectives_explained(verdicts: Sequence[Verdict], culprits: dict[int, _Culprit]) -> None:
    """Blame a bad collective on a narrower fault of its nodes. Only slow links explain a slow one."""
    narrower: dict[tuple[Kind, str], _Culprit] = {}

    def width(number: int) -> tuple[int, bool]:
        return len(verdicts[number].made.hosts), WORKLOADS[verdicts[number].made.test].is_collective

    for number in sorted(culprits, key=width):
        own, workload = culprits[number], WORKLOADS[verdicts[number].made.test]
        if workload.is_collective:
            own = culprits[number] = next(filter(None, (narrower.get((own.kind, host)) for host in own.hosts)), own)
        if len(own.hosts) == 1 and (own.kind != "low" or workload.is_collective or workload is PeerBandwidth):
            narrower.setdefault((own.kind, own.hosts[0]), own)


def _with_nodes_joined(verdicts: Sequence[Verdict], culprits: dict[int, _Culprit], nodes: Mapping[str, Node]) -> None:
    """Make one culprit of whole nodes that are slow or cannot run in the same test, if they are most of the nodes."""
    first_test = {culprit: verdicts[number].made.test for number, culprit in reversed(culprits.items())}
    alike = defaultdict(list)
    for culprit, test in first_test.items():
        is_whole = len(culprit.hosts) == 1 and (not culprit.gpus or len(nodes[culprit.hosts[0]].gpus) == 1)
        if is_whole and culprit.kind in ("low", "error"):
            alike[culprit.kind, test].append(culprit)
    joined: dict[_Culprit, _Culprit] = {}
    for (kind, _), found in alike.items():
        if _is_majority(len(found), len(nodes)):
            joined |= dict.fromkeys(found, _Culprit(kind, tuple(sorted(each.hosts[0] for each in found))))
    culprits.update({number: joined[culprit] for number, culprit in culprits.items() if culprit in joined})


def _subject(culprit: _Culprit, node: Node) -> str:
    if culprit.gpus[1:]:
        one, other = sorted(node.gpu(key).index for key in culprit.gpus)
        return f"{node.host}, the link between GPU {one} and GPU {other}"
    return node.describe(culprit.gpus[0]) if culprit.gpus else name_hosts(culprit.hosts)


def _name(verdict: Verdict) -> str:
    return WORKLOADS[verdict.made.test].requirement(verdict.made)


def _evidence(culprit: _Culprit, own: Sequence[Verdict], nodes: Mapping[str, Node]) -> str:
    """Return the worst measurement of each test, and how far the fault reaches. Each wrong precision has its seed."""
    alike = defaultdict(list)
    for each in own:
        alike[_name(each) if culprit.kind == "wrong" else each.made.test].append(each)
    sentences = []
    for worst, *others in alike.values():
        assert worst.trouble
        made, text = worst.made, worst.trouble.evidence
        if made.gpus and not made.ranks and (made.gpus[:1] != culprit.gpus):
            text = f"On GPU {nodes[made.hosts[0]].gpu(made.gpus[0]).index}, t{text[1:]}"
        names = ", ".join(dict.fromkeys(map(_name, others)))
        more = f" The same goes for {count_of(len(others), 'more measurement')} ({names})." if others else ""
        sentences.append(text + more)
    keys = {key for each in own if not each.made.ranks for key in each.made.gpus}
    if culprit.hosts[1:] and any(len(each.made.hosts) == 1 for each in own):
        sentences.append(f"It affects {len(culprit.hosts):,} of {count_of(len(nodes), 'node')}.")
    elif keys and not culprit.gpus:
        sentences.append(f"It affects GPUs {format_cpus(nodes[culprit.hosts[0]].gpu(key).index for key in keys)}.")
    return " ".join(sentences)


def _fix(culprit: _Culprit, worst: Measurement) -> str:
    workload = WORKLOADS[worst.test]
    if culprit.kind == "low":
        return workload.if_slow if culprit.gpus or not worst.gpus else workload.if_all_slow
    if culprit.kind == "wrong":
        return f"{workload.replay(worst)} {REPLACE if len(culprit.gpus) == 1 else _SHARED_FIX}"
    return _COLLECTIVE_FIX if workload.is_collective else _FIXES[culprit.kind]


def _fault(culprit: _Culprit, own: list[Verdict], nodes: Mapping[str, Node]) -> Fault:
    def rank(verdict: Verdict) -> tuple[bool, bool]:
        return WORKLOADS[verdict.made.test].is_collective, not (verdict.trouble and verdict.trouble.severity == "fail")

    own.sort(key=rank)
    worst = own[0].made
    severity: Severity = "fail" if any(each.trouble and each.trouble.severity == "fail" for each in own) else "warn"
    ids = {"stuck": "driver-stuck", "error": "test-failed", "wrong": WORKLOADS[worst.test].if_wrong}
    subject, evidence = _subject(culprit, nodes[culprit.hosts[0]]), _evidence(culprit, own, nodes)
    finding = Finding(ids.get(culprit.kind, f"{worst.test}-low"), severity, subject, evidence, _fix(culprit, worst))
    return Fault(finding, culprit.kind, culprit.hosts, culprit.gpus[0] if len(culprit.gpus) == 1 else None)


def faults_of(verdicts: Sequence[Verdict], nodes: Mapping[str, Node]) -> dict[int, Fault]:
    """Return the fault of each verdict that has a trouble, by its number. Many may have the same."""
    culprits = dict(_first_culprits(verdicts))
    _with_collectives_explained(verdicts, culprits)
    _with_nodes_joined(verdicts, culprits, nodes)
    explained = defaultdict(list)
    for number, culprit in sorted(culprits.items()):
        explained[culprit].append(verdicts[number])
    faults = {culprit: _fault(culprit, own, nodes) for culprit, own in explained.items()}
    return {number: faults[culprit] for number, culprit in culprits.items()}
