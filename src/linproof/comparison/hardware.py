"""What has changed in the nodes themselves: their settings, their boards, and whether they are there."""

from collections import Counter
from collections.abc import Iterable, Iterator

from linproof.changes.records import Change
from linproof.changes.settings import IDENTITIES, changes_between, label_of
from linproof.changes.wording import named_nodes
from linproof.comparison.boards import Boards, Installed
from linproof.comparison.document import ChangedBoard, ChangedSetting, CompareFinding, PlacedBoard
from linproof.comparison.side import Side
from linproof.core.finding import Severity
from linproof.core.text import count_of

_MOST_LABELS = 6


def about_hosts(name: str, severity: Severity, hosts: Iterable[str], evidence: str, fix: str = "") -> CompareFinding:
    own = tuple(sorted(hosts))
    return CompareFinding(name, severity, named_nodes(own), evidence, fix, hosts=own)


def changed_settings(before: Side, after: Side, boards: Boards, methods: Iterable[Change]) -> list[ChangedSetting]:
    """Return each change once, the most widespread first. A new board's settings are set against its slot's."""
    hosts: dict[Change, dict[str, None]] = {change: dict.fromkeys(after.nodes) for change in methods}
    gpus = Counter[Change]()
    for was, now in boards.hosts.items():
        for change in changes_between(before.nodes[was].settings, after.nodes[now].settings):
            hosts.setdefault(change, {})[now] = None
    for old, new in (*boards.same, *boards.replaced):
        for change in changes_between(old.gpu.settings, new.gpu.settings):
            hosts.setdefault(change, {})[new.host] = None
            gpus[change] += 1
    found = (ChangedSetting(*change, tuple(sorted(own)), gpus[change] or None) for change, own in hosts.items())
    return sorted(found, key=lambda each: (each.name in IDENTITIES, -len(each.hosts)))


def setting_finding(each: ChangedSetting) -> CompareFinding:
    on = f", on {count_of(each.gpus, 'GPU')}" if each.gpus else ""
    return about_hosts("setting-changed", "info", each.hosts, f"{each.label} {each.before} -> {each.after}{on}.")


def unrecorded(before: Side, after: Side) -> str:
    """Return a sentence on the settings that only one side has, or on a driver that neither has."""
    old, new = (
        {key: None for node in side.nodes.values() for key, _ in node.all_settings()} for side in (before, after)
    )
    sentences = []
    for name, own, other in (("BEFORE", old, new), ("AFTER", new, old)):
        known = set(map(label_of, own))
        if labels := [label for label in dict.fromkeys(map(label_of, other)) if label not in known]:
            labels.sort(key=lambda label: label not in ("driver", "power limit"))
            more = f" and {len(labels) - _MOST_LABELS} more" if labels[_MOST_LABELS:] else ""
            sentences.append(f"{name} does not record: {', '.join(labels[:_MOST_LABELS])}{more}.")
    if "driver" not in old | new and any(node.gpus for node in after.nodes.values()):
        sentences.append("Neither side records the driver.")
    return " ".join(sentences)


def _placed(board: Installed | None) -> PlacedBoard | None:
    if board is None:
        return None
    return PlacedBoard(board.host, board.gpu.index, board.gpu.pci_address, board.serial, board.gpu.uuid)


def changed_boards(boards: Boards) -> tuple[ChangedBoard, ...]:
    return tuple(ChangedBoard(fate, _placed(old), _placed(new)) for fate, old, new in boards.changes())


def board_findings(before: Side, after: Side, boards: Boards) -> Iterator[CompareFinding]:
    for fate, old, new in boards.changes():
        severity: Severity = "info"
        evidence, fix, board = "It is not in BEFORE.", "", new or old
        if old and new:
            evidence = f"It has replaced {old.name}." if fate == "replaced" else f"It has moved from {old.slot}."
        elif old:
            evidence = "It is not in AFTER."
            # A run lists only the GPUs that it used.
            now = after.nodes[boards.hosts[old.host]]
            if after.command != "run" and len(now.gpus) < len(before.nodes[old.host].gpus):
                severity, fix = "fail", "If nobody took it out or hid it, inspect its power and seating."
        assert board
        yield CompareFinding(f"board-{fate}", severity, board.described(), evidence, fix, hosts=(board.host,))


def node_findings(before: Side, after: Side, boards: Boards) -> Iterator[CompareFinding]:
    if lost := after.silent - before.silent:
        fix = "Find out why it does not answer, and then repeat the command."
        yield about_hosts("node-silent", "fail", lost, "It gave no answer in AFTER.", fix)
    if still := after.silent & before.silent:
        yield about_hosts("node-silent", "warn", still, "It gave no answer in BEFORE or in AFTER.")
    if gone := {*before.nodes, *before.silent} - boards.hosts.keys() - {*after.nodes, *after.silent}:
        yield about_hosts(
            "node-gone", "warn", gone, f"Only BEFORE has {_these(gone)}, so the comparison says nothing of that part."
        )
    if new := after.nodes.keys() - boards.hosts.values():
        yield about_hosts("node-new", "info", new, f"Only AFTER has an answer from {_these(new)}.")
    for was, now in boards.hosts.items():
        if was != now:
            yield about_hosts("node-differs", "info", [now], f"It is compared with a node of another name, {was}.")


def _these(hosts: set[str]) -> str:
    return f"these {len(hosts):,} nodes" if len(hosts) > 1 else "this node"
