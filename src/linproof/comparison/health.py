"""Changed verdicts, and the failures and warnings that are new or have gone."""

import re
from collections.abc import Iterator, Sequence

from linproof.comparison.boards import Boards
from linproof.comparison.document import CompareFinding
from linproof.comparison.hardware import about_hosts
from linproof.comparison.side import Side
from linproof.core.finding import Finding, Severity
from linproof.core.text import name_subjects
from linproof.policy.requirement import FinalVerdict

_BEST_FIRST: tuple[FinalVerdict, ...] = ("passed", "incomplete", "failed")
_UUID = re.compile(r"\(.*?\b((?:GPU|MIG)-[^,)]+)")
# The findings that say only that a rate is too low. They blame each GPU for itself.
_OF_SPEED = re.compile(r"(gemm|linpack|.*bandwidth|all-.*|reduce-scatter)-low|slow-unit|fleet-slow|fabric-slow")
_LEVELS = ("passive", "quick", "extended")


def _is_as_thorough(before: Side, after: Side) -> bool:
    """Return False for a check at a lower level, which cannot show that a fault has gone."""
    return not (before.level in _LEVELS and after.level in _LEVELS[: _LEVELS.index(before.level)])


def _verdict_finding(old: FinalVerdict, new: FinalVerdict, hosts: Sequence[str], whose: str) -> CompareFinding:
    is_worse = _BEST_FIRST.index(new) > _BEST_FIRST.index(old)
    evidence = f"{whose} verdict went from {old} to {new}."
    return about_hosts(f"verdict-{'worse' if is_worse else 'better'}", "fail" if is_worse else "info", hosts, evidence)


def verdict_findings(before: Side, after: Side) -> Iterator[CompareFinding]:
    return (
        each for each in _changed_verdicts(before, after) if each.severity == "fail" or _is_as_thorough(before, after)
    )


def _changed_verdicts(before: Side, after: Side) -> Iterator[CompareFinding]:
    """Yield the nodes whose verdicts changed alike. A node that did not answer has a finding of its own."""
    changed: dict[tuple[FinalVerdict, FinalVerdict], list[str]] = {}
    for host, new in after.verdicts.items():
        if (old := before.verdicts.get(host, new)) != new and host not in after.silent:
            changed.setdefault((old, new), []).append(host)
    for (old, new), hosts in changed.items():
        yield _verdict_finding(old, new, hosts, "Their" if hosts[1:] else "Its")
    if (
        before.verdict
        and after.verdict
        and before.verdict != after.verdict
        and not (before.verdicts and after.verdicts)
    ):
        finding = _verdict_finding(before.verdict, after.verdict, list(after.nodes), f"The {after.command}'s")
        # Leaving out the node that failed is no repair.
        if finding.severity == "fail" or len(after.nodes) >= len(before.nodes):
            yield finding


def _host_of(finding: Finding) -> str:
    return finding.subject.partition(",")[0]


def _alike(findings: list[Finding]) -> Iterator[tuple[Finding, str, list[str]]]:
    """Yield the first finding of each id and severity, with the subjects and hosts of all."""
    alike: dict[tuple[str, Severity], list[Finding]] = {}
    for each in findings:
        alike.setdefault((each.id, each.severity), []).append(each)
    for own in alike.values():
        yield own[0], name_subjects([*dict.fromkeys(each.subject for each in own)]), sorted(set(map(_host_of, own)))


def finding_changes(before: Side, after: Side, boards: Boards, has_losses: bool) -> Iterator[CompareFinding]:
    """Yield the new and the cleared findings. A board's finding is the same one wherever the board is now."""
    places = {(old.host, old.key): (new.host, new.key) for old, new in boards.same}

    def key(finding: Finding, *, is_before: bool) -> tuple[str, object]:
        host = _host_of(finding)
        if board := _UUID.search(finding.subject):
            return finding.id, places.get((host, board[1]), (host, board[1])) if is_before else (host, board[1])
        return finding.id, (boards.hosts.get(host, host) if is_before else host) + finding.subject[len(host) :]

    old, new = ([each for each in side.findings if each.severity != "info"] for side in (before, after))
    had = {(key(each, is_before=True), severity) for each in old for severity in (each.severity, "warn")}
    has = {key(each, is_before=False) for each in new}
    # A loss of speed has been told of already, with its cause, and so has a node that did not answer.
    added = (each for each in new if not (has_losses and _OF_SPEED.fullmatch(each.id)))
    added = (each for each in added if _host_of(each) not in after.silent)
    for first, subject, hosts in _alike(
        [each for each in added if (key(each, is_before=False), each.severity) not in had]
    ):
        evidence = f"New ({first.id}): {first.evidence}"
        yield CompareFinding(
            "finding-new", first.severity, subject, evidence, first.fix, hosts=(*filter(after.nodes.get, hosts),)
        )

    is_as_thorough = _is_as_thorough(before, after)
    absent = {*before.nodes, *before.silent} - boards.hosts.keys() - after.nodes.keys()
    gone = [each for each in old if key(each, is_before=True) not in has and _host_of(each) not in absent]
    for first, subject, hosts in _alike(gone):
        name, words = (
            ("cleared", "No longer found") if is_as_thorough else ("unchecked", "Not found at this lower level")
        )
        evidence = f"{words} ({first.id}): {first.evidence}"
        yield CompareFinding(f"finding-{name}", "info", subject, evidence, hosts=(*filter(after.nodes.get, hosts),))


def digest_findings(before: Side, after: Side) -> Iterator[CompareFinding]:
    for (kind, numerics), digests in after.digests.items():
        if len(digests | before.digests.get((kind, numerics), digests)) > 1:
            evidence = f"The same solve ({numerics.partition('; ')[0]}) gave different bits, so one of them is wrong."
            fix = "Find the part that computes wrongly: linproof burn --duration 1h --out FOLDER"
            yield about_hosts("silent-corruption", "fail", after.nodes, evidence, fix)
