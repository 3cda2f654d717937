"""A loss or a gain as a finding: who has it, how large it is, what changed with it, and what to do."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import median

from linproof.changes.causes import Board, Cause
from linproof.changes.effects import LEAST_SHIFT, Effect, Judged
from linproof.changes.records import ALL_PRECISIONS, Change, Kind, Pair
from linproof.core.finding import Finding, Severity
from linproof.core.text import count_of
from linproof.core.units import format_value
from linproof.launch.hosts import fold_hosts

_MOST_CHARACTERS = 60
_MOST_NAMED = 3
_LEAST_DEGREES = 5
_CONDITIONS = {"clock_mhz": ("clock", "MHz"), "watts": ("power", "W"), "temperature": ("temperature", "C")}
_UNRECORDED = "the cooling, the power supply, locked clocks, settings in the BIOS, and other work on the node"
_OWN_FIX = "Check its cooling, power and clocks. If it stays slower, swap it with a good board and measure again."
_LINK_FIX = "Check the links between them: linproof check --level extended"


def named_nodes(hosts: Iterable[str]) -> str:
    return fold_hosts(hosts, _MOST_CHARACTERS)


def percent(shift: float) -> str:
    return f"{math.expm1(min(shift, 20)):+.1%}"


def _listed(items: Iterable[object], most: int = _MOST_NAMED) -> str:
    texts = list(map(str, items))
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if texts[most:] else "")


def medians(pairs: Sequence[Pair], name: str) -> tuple[float, float] | None:
    """Return the median of a field of the figures before and after, over the pairs that have both."""
    both = [(old, new) for pair in pairs if (old := getattr(pair.before, name)) and (new := getattr(pair.after, name))]
    return (median(old for old, _ in both), median(new for _, new in both)) if both else None


def _conditions(pairs: Sequence[Pair]) -> Iterator[str]:
    for name, (words, unit) in _CONDITIONS.items():
        old, new = medians(pairs, name) or (1, 1)
        if abs(new - old) >= (_LEAST_DEGREES if unit == "C" else LEAST_SHIFT * old):
            yield f"{words} {old:,.0f} -> {new:,.0f} {unit}"


class Wording:
    def __init__(self, kinds: Sequence[Judged], describe: Callable[[Board], str], unrecorded: str = "") -> None:
        """`describe` names a board. `unrecorded` is a sentence on the settings that one side lacks."""
        self._kinds: dict[Kind, Judged] = {each.kind: each for each in kinds}
        self._describe, self._unrecorded = describe, unrecorded
        boards = {(pair.after.hosts[0], key) for each in kinds for pair in each.pairs for key in pair.after.gpus}
        self._gpus_on = Counter(host for host, _ in boards)

    def _subject(self, cause: Cause) -> str:
        first = cause.effects[0]
        figure, hosts = first.pairs[0].after, named_nodes(cause.hosts)
        if cause.board:
            return self._describe(cause.board)
        if first.scope == "one" and figure.gpus:
            one, other = (self._describe((figure.hosts[0], key)).partition(" (")[0] for key in figure.gpus)
            return f"{one} and {other.rpartition(', ')[2]}"
        if not cause.boards:
            return f"{hosts}, {figure.port}" if figure.port and first.scope == "one" else hosts
        count, total = len(cause.boards), sum(self._gpus_on[host] for host in cause.hosts)
        return f"{hosts}, all {count:,} GPUs" if count == total else f"{hosts}, {count:,} of {total:,} GPUs"

    def _size(self, effect: Effect) -> str:
        old, new = (format_value(each, effect.kind.unit) for each in medians(effect.pairs, "rate") or ())
        size = f"{abs(math.expm1(min(effect.shift, 20))):.1%}"
        text = f"{effect.kind.title} is {size} {'slower' if effect.shift < 0 else 'faster'}: {old} -> {new}"
        whole = self._kinds[effect.kind]
        if abs(effect.shared) >= LEAST_SHIFT / 2:
            return f"{text}, against {percent(effect.shared)} for the rest."
        if (others := len(whole.pairs) - len(effect.pairs)) and not effect.pairs[others:]:
            return f"{text}, against {percent(whole.shift)} for the median of all {len(whole.pairs):,}."
        return f"{text}."

    def _changes(self, cause: Cause) -> str:
        pairs = cause.effects[0].pairs
        if cause.suspects:
            return f"What changed with it: {_listed(sorted(cause.suspects), 2 * _MOST_NAMED)}."
        counts = Counter[Change](change for pair in pairs for change in sorted(pair.changes))
        if not counts:
            return f"Nothing that is recorded changed. {self._unrecorded}".rstrip()
        if by_all := [change for change, count in counts.items() if count == len(pairs)]:
            return f"Nothing changed here alone: others also had {_listed(by_all)}."
        some = (f"{change} on {count:,}" for change, count in counts.most_common())
        return f"No one change is common to all {count_of(len(pairs), 'figure')}: {_listed(some)}."

    def _evidence(self, cause: Cause) -> str:
        first, *others = cause.effects
        sentences = [self._size(first)]
        more = {each.kind.title: each.shift for each in others if each.kind.variant != ALL_PRECISIONS}
        more.pop(first.kind.title, None)
        if more:
            largest = sorted(more, key=lambda title: -abs(more[title]))
            sentences.append(f"Also {_listed(f'{title} {percent(more[title])}' for title in largest)}.")
        sentences.append(self._changes(cause))
        if conditions := list(_conditions(first.pairs)):
            sentences.append(f"Under load: {', '.join(conditions)}.")
        return " ".join(sentences)

    def _fix(self, cause: Cause) -> str:
        first = cause.effects[0]
        labels = list(dict.fromkeys(each.label for each in sorted(cause.suspects)))
        if labels[1:]:
            return f"Suspect these: {_listed(labels, 2 * _MOST_NAMED)}. On one node, undo each in turn and measure."
        if labels:
            return f"Suspect the {labels[0]}. Undo that change on one node, and measure again."
        if cause.board and self._kinds[first.kind].pairs[1:]:
            return _OWN_FIX
        if first.scope == "one" and first.pairs[0].after.gpus[1:]:
            return _LINK_FIX
        if cause.boards and not cause.board:
            return f"No single board is at fault. Look at what they share: {_UNRECORDED}."
        network = "the network, " if first.pairs[0].after.hosts[1:] else ""
        return f"Measure again. If it stays, look at {network}{_UNRECORDED}."

    def finding(self, cause: Cause, severity_of_a_loss: Severity) -> Finding:
        is_shared = not cause.board and len(cause.effects[0].pairs) > 1
        ids = ("shared-gain", "shared-loss") if is_shared else ("faster", "slower")
        name = f"board-{ids[cause.is_loss]}" if cause.board else ids[cause.is_loss]
        subject, evidence = self._subject(cause), self._evidence(cause)
        if cause.is_doubtful:
            return Finding(
                name, "warn", subject, f"{evidence} One run among so many may have strayed.", "Measure again."
            )
        if cause.is_loss:
            return Finding(name, severity_of_a_loss, subject, evidence, self._fix(cause))
        return Finding(name, "info", subject, evidence)
