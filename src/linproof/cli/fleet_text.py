"""The text of a check of many nodes, in which like nodes and like findings are folded."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from linproof.cli.check import measured_text
from linproof.cli.text import finding_text, table
from linproof.core.finding import Finding
from linproof.core.text import count_of, name_hosts, printable
from linproof.hardware.saved import UNREADABLE
from linproof.health.fleet.judging import OUT_OF_SERVICE
from linproof.health.fleet.nodes import REFUSED, SILENT
from linproof.health.fleet.records import CheckedNode, FleetCheckDocument, ListedNode
from linproof.launch.hosts import fold_hosts
from linproof.policy.requirement import TABLE_HEADING, table_row

Item = TypeVar("Item")
# What fits on a screen, unless --verbose is given.
MOST_GROUPS, _MOST_FINDINGS, _MOST_GAPS, LIST_CHARACTERS = 12, 8, 4, 300
GAP_WORDS = {SILENT: "did not answer", UNREADABLE: "could not be read", REFUSED: "could not be checked"}
_STATES = ("passed", "incomplete", *GAP_WORDS.values(), "failed")
# What differs from board to board in the text of one and the same finding.
_IDENTITY = re.compile(r"(?:GPU|MIG)-[0-9a-fA-F-]+|\b[0-9a-fA-F]{4,8}:[0-9a-fA-F:.]{5,7}|\bserial \w+")


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def hosts_text(hosts: Iterable[str], verbose: bool) -> str:
    return printable(fold_hosts(hosts, None if verbose else LIST_CHARACTERS))


def gap_of(node: ListedNode) -> str | None:
    return next((GAP_WORDS[each.id] for each in node.findings if each.id in GAP_WORDS), None)


def slurm_text(node: ListedNode) -> str | None:
    if node.slurm is None:
        return None
    return f"{node.slurm.state} in Slurm" + (node.slurm.reason and f": {node.slurm.reason[:100]}")


def _state(node: CheckedNode) -> str:
    return node.verdict if node.verdict == "failed" else gap_of(node) or node.verdict


def _remarks(node: CheckedNode) -> str:
    """Return what sets a node apart, in a few words: its faults, what it lacks, how it differs, and Slurm's state."""
    # Of two findings with one id, the worse one counts.
    ids = {each.id: each.severity for each in reversed(node.findings) if each.severity != "info"}
    own = sorted(name for name in ids if name not in (*GAP_WORDS, OUT_OF_SERVICE) and not name.startswith("drift-"))
    unshown = [each.name for each in node.requirements if each.status == "not-shown"]
    kinds = (
        ("", [name for name in own if ids[name] == "fail"]),
        ("not shown: ", list(dict.fromkeys(unshown)) if _state(node) == "incomplete" else []),
        ("warnings: ", [name for name in own if ids[name] == "warn"]),
        ("differs in ", sorted(name.removeprefix("drift-") for name in ids if name.startswith("drift-"))),
    )
    parts = [words + name_hosts(names) for words, names in kinds if names]
    parts += filter(None, [slurm_text(node)])
    return f" ({'; '.join(parts)})" if parts else ""


def _node_lines(nodes: Sequence[CheckedNode], verbose: bool) -> str:
    """Return a line for each group of like nodes. If there are too many, the smallest are folded by their state."""
    groups = sorted(grouped(nodes, lambda node: (_state(node), _remarks(node))), key=len, reverse=True)
    kept = len(groups) if verbose or len(groups) <= MOST_GROUPS else MOST_GROUPS - len(_STATES)
    lines = [(group, _remarks(group[0])) for group in groups[:kept]]
    rest = grouped((node for group in groups[kept:] for node in group), lambda node: (_state(node), not _remarks(node)))
    lines += [(group, _remarks(group[0]) and " (with other findings)") for group in rest]
    lines.sort(key=lambda line: (_STATES.index(_state(line[0][0])), bool(line[1])))
    return "".join(
        f"{hosts_text((node.host for node in group), verbose)} {_state(group[0])}{printable(remarks)}\n"
        for group, remarks in lines
    )


class _Found(NamedTuple):
    finding: Finding
    # Empty for a finding about the fleet.
    hosts: list[str]

    def wording(self) -> Hashable:
        """Return what two findings share if they say the same of whole nodes, so that folding them loses nothing."""
        return replace(self.finding, subject="") if self.hosts == [self.finding.subject] else self.finding

    def likeness(self) -> Hashable:
        """Return what two findings share if they differ only in the node and the board."""
        text = _IDENTITY.sub("", f"{self.finding.evidence}\n{self.finding.fix}")
        if len(self.hosts) == 1 and self.hosts[0] in text:
            text = re.sub(rf"\b{re.escape(self.hosts[0])}\b", "", text)
        return self.finding.id, self.finding.severity, text


def _folded(like: Sequence[_Found], verbose: bool) -> Finding:
    """Return one finding for several. Unless their texts are the same, it quotes the first as an example."""
    first, hosts = like[0].finding, dict.fromkeys(host for each in like for host in each.hosts)
    if not hosts:
        return replace(first, subject=f"{first.subject}, and {len(like) - 1:,} like it") if like[1:] else first
    if not like[1:]:
        # A finding about many nodes lists only a few, and on an even split it is about more nodes than it lists.
        is_listed = first.subject == name_hosts(list(hosts))
        return replace(first, subject=fold_hosts(hosts, None if verbose else LIST_CHARACTERS)) if is_listed else first
    subject = fold_hosts(hosts, None if verbose else LIST_CHARACTERS)
    boards = [each.finding.subject for each in like if ", GPU" in each.finding.subject]
    subject += f", {count_of(len(set(boards)), 'GPU')}" if boards else ""
    if all((each.finding.evidence, each.finding.fix) == (first.evidence, first.fix) for each in like):
        return replace(first, subject=subject)
    return replace(first, subject=f"{subject}, such as {first.subject}")


def findings_text(findings: Sequence[Finding], nodes: Sequence[ListedNode], verbose: bool) -> str:
    """Return the findings, folded. Without `verbose` they fit on a screen, and the nodes' own notes are left out."""
    hosts: dict[Finding, list[str]] = {each: [] for each in findings}
    for node in nodes:
        for each in filter(hosts.__contains__, node.findings):
            hosts[each].append(node.host)
    found = [_Found(*each) for each in hosts.items()]
    if verbose:
        return "".join(finding_text(_folded(like, verbose)) for like in grouped(found, _Found.wording))
    # The lines of the nodes have Slurm's states already.
    shown = [
        each
        for each in found
        if each.finding.id != OUT_OF_SERVICE
        and (each.finding.severity != "info" or not each.hosts or each.finding.id.startswith("drift-"))
    ]
    groups = grouped(shown, lambda each: each.likeness() if each.hosts else each.finding)
    if len(groups) > _MOST_FINDINGS:
        groups = grouped(shown, lambda each: (each.finding.id, each.finding.severity))
    text = "".join(finding_text(_folded(like, verbose)) for like in groups[:_MOST_FINDINGS])
    if more := [like[0].finding.id for like in groups[_MOST_FINDINGS:]]:
        text += f"and {name_hosts(more)}, which --verbose lists\n"
    return text


def _gaps_text(document: FleetCheckDocument, verbose: bool) -> str:
    """Return why requirements are not shown, apart from the nodes without an answer, which have findings."""
    rows = [(node.host, row) for node in document.nodes if node.machine for row in node.requirements]
    rows += [("", row) for row in document.requirements if row.name == "cluster-nodes"]
    gaps = [(host, row) for host, row in rows if row.status == "not-shown" and row.name != "saved-files"]
    groups = grouped(gaps, lambda gap: (gap[1].evidence, gap[1].command))
    text = ""
    for like in groups if verbose else groups[:_MOST_GAPS]:
        (host, row), names = like[0], ", ".join(dict.fromkeys(row.name for _, row in like))
        where = hosts_text((host for host, _ in like), verbose) if host else f"{row.measured} of {row.required}"
        text += (
            f"not shown: {names}: {where}: {printable(row.evidence)}\n  to show it: {printable(row.command or '')}\n"
        )
    more = 0 if verbose else len(groups) - _MOST_GAPS
    return text + (f"and {count_of(more, 'other reason')}, which --verbose lists\n" if more > 0 else "")


def _measurement_table(nodes: Sequence[CheckedNode]) -> str:
    """Return the range of each test's rates, with the node of the lowest."""
    made = [(each.value, node.host, each) for node in nodes for each in node.measurements if each.value is not None]
    rows = []
    for like in grouped(made, lambda one: (one[2].test, one[2].variant, one[2].unit)):
        like.sort(key=lambda one: one[0])
        (_, host, lowest), values = like[0], (like[at][0] for at in (0, len(like) // 2, -1))
        rows.append(
            (f"{lowest.test} {lowest.variant}".strip(), *(measured_text(value, lowest.unit) for value in values), host)
        )
    return table(("test", "lowest", "median", "highest", "lowest on"), rows, None) if rows else ""


def states_text(nodes: Sequence[CheckedNode]) -> str:
    """Return the counts, such as "62 of 64 nodes passed, 1 failed, 1 did not answer"."""
    counts = Counter(map(_state, nodes))
    others = (f"{counts[state]:,} {state}" for state in reversed(_STATES[1:]) if counts[state])
    text = ", ".join((f"{counts['passed']:,} of {count_of(len(nodes), 'node')} passed", *others))
    return text + (f"; {out:,} out of service in Slurm" if (out := sum(bool(node.slurm) for node in nodes)) else "")


def fleet_text(document: FleetCheckDocument, *, verbose: bool) -> str:
    nodes = document.nodes
    without_gpus = [node.host for node in nodes if node.verdict == "passed" and node.machine and not node.machine.gpus]
    parts = (
        _node_lines(nodes, verbose),
        table(TABLE_HEADING, list(map(table_row, document.requirements)), None) if verbose else "",
        _measurement_table(nodes) if verbose or document.level != "passive" else "",
        findings_text(document.findings, nodes, verbose) + _gaps_text(document, verbose),
        f"{document.verdict.capitalize()}: {states_text(nodes)}.\n"
        + (f"No GPU was checked on {hosts_text(without_gpus, verbose)}.\n" if without_gpus else ""),
    )
    return "\n".join(filter(None, parts))
