"""`linproof compare`."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress

from linproof import api
from linproof.changes.wording import named_nodes
from linproof.cli.parameters import command
from linproof.cli.streams import print_new_findings
from linproof.cli.text import finding_text, table
from linproof.comparison.answer import Comparison
from linproof.comparison.document import ChangedSetting, ComparedFigure, CompareFinding
from linproof.comparison.options import CompareOptions
from linproof.core.text import count_of, printable
from linproof.core.units import format_value

# What fits on one screen.
_MOST_FIGURES, _MOST_SETTINGS, _MOST_FINDINGS, _MOST_OF_A_KIND = 8, 6, 7, 3
_BAD = ("worse", "not-comparable")
_HEADLINES = {
    "worse": "Worse",
    "not-comparable": "Not comparable",
    "better": "Better",
    "changed": "Changed, and no worse",
    "unchanged": "Unchanged",
}


def _headline(found: Comparison) -> str:
    before, after = found.before, found.after
    gpus = sum(len(node.gpus) for node in after.nodes.values())
    fleet = (f"{count_of(gpus, 'GPU')} on " if gpus else "") + count_of(len(after.nodes) + len(after.silent), "node")
    verdicts = f" Verdict: {before.verdict} -> {after.verdict}." if before.verdict and after.verdict else ""
    files = f"{printable(before.file)} -> {printable(after.file)}"
    is_partial = found.verdict not in _BAD and any(
        each.id == "not-compared" and each.severity == "warn" for each in found.findings
    )
    outcome = _HEADLINES[found.verdict] + (", as far as it was compared" if is_partial else "")
    return f"{outcome}: {after.command} of {fleet}, {files}.{verdicts}\n"


def _both(values: tuple[float, float] | None) -> str | None:
    return f"{values[0]:,.0f} -> {values[1]:,.0f}" if values else None


def _figure_row(each: ComparedFigure, varying: Sequence[str]) -> tuple[object, ...]:
    named = (f"{name} {each.parameters[name]}" for name in varying if name in each.parameters)
    title = ", ".join((f"{each.workload} {each.variant or ''}".rstrip(), *named))
    counts = ((each.slower, "slower"), (each.faster, "faster"))
    moved = ", ".join(f"{count:,} {word}" if each.count > 1 else word for count, word in counts if count) or "same"
    rates = (format_value(rate, each.unit) for rate in (each.before, each.after))
    change, limit = f"{each.change:+.1%}", f"{each.limit:.1%}"
    states = map(_both, (each.iterations, each.watts, each.clock_mhz))
    return title, f"{each.count:,}", *rates, change, limit, moved, *states


def _figures_text(found: Comparison) -> str:
    figures = found.figures
    if not figures:
        return ""
    # The widest changes go first only if not all fit.
    by_size = sorted(
        figures, key=lambda each: (-each.slower, -each.faster, each.workload != "linpack", -abs(each.change))
    )
    shown, hidden = (by_size[:_MOST_FIGURES], by_size[_MOST_FIGURES:]) if figures[_MOST_FIGURES:] else (figures, [])
    values: dict[tuple[str, str | None], dict[str, set[str]]] = {}
    for each in figures:
        for name, value in each.parameters.items():
            values.setdefault((each.workload, each.variant), {}).setdefault(name, set()).add(value)

    def row(each: ComparedFigure) -> tuple[object, ...]:
        own = values.get((each.workload, each.variant), {})
        return _figure_row(each, [name for name in own if len(own[name]) > 1 or name in ("N", "size")])

    heading = ("figure", "of", "before", "after", "change", "limit", "found", "steps", "watts", "MHz")
    has_steps, has_state = any(each.iterations for each in shown), any(each.watts or each.clock_mhz for each in shown)
    wanted = [{"steps": has_steps, "watts": has_state, "MHz": has_state}.get(name, True) for name in heading]
    text = table([*compress(heading, wanted)], [[*compress(row(each), wanted)] for each in shown])
    if hidden:
        moved = sum(bool(each.slower or each.faster) for each in hidden)
        text += f"and {len(hidden):,} more, of which {moved or 'none'} changed. --json lists all.\n"
    return text + _scatter_text(shown, found.stated_scatter)


def _scatter_text(figures: Sequence[ComparedFigure], stated: float | None) -> str:
    text = "A change within the limit may be scatter."
    if all(each.basis != "assumed" for each in figures):
        known = {word for each in figures for word in each.basis.split(" and ")}
        sources = {"repeats": "the repeats", "agreement": "how well like GPUs or nodes agree"}
        return f"{text} It is from {', and '.join(words for name, words in sources.items() if name in known)}.\n"
    assumed = "1% a run on GPUs, 3% elsewhere, more if short (see --scatter)"
    assumed = f"{stated:.1%} a run, from --scatter" if stated else assumed
    return f"{text}\nWith no repeats to show it, scatter is assumed: {assumed}.\n"


def _setting_row(each: ChangedSetting) -> tuple[object, ...]:
    gpus = f"{count_of(each.gpus, 'GPU')} of " if each.gpus else ""
    return each.label, each.before, each.after, gpus + named_nodes(each.hosts)


def _settings_text(found: Comparison) -> str:
    if not found.settings:
        return "No recorded setting changed.\n" if found.is_comparable else ""
    return table(("setting", "before", "after", "on"), list(map(_setting_row, found.settings)), _MOST_SETTINGS)


def _findings_text(findings: Sequence[CompareFinding]) -> str:
    """Show the first finding of each kind, and as many more as fit. Name the nodes of the rest."""
    seen, ranks = Counter[tuple[str, str]](), []
    listed = [each for each in findings if each.id != "setting-changed"]
    for each in listed:
        # New findings are joined by their ids already, so each is a kind of its own.
        ranks.append(seen[each.id, each.severity] // (_MOST_OF_A_KIND if each.id == "finding-new" else 1))
        seen[each.id, each.severity] += 1
    order = sorted(
        range(len(listed)), key=lambda number: (listed[number].severity == "info" and ranks[number], ranks[number])
    )
    shown = {
        number for number in order[:_MOST_FINDINGS] if ranks[number] < _MOST_OF_A_KIND or not listed[_MOST_FINDINGS:]
    }
    rest: dict[str, list[CompareFinding]] = {}
    for number, each in enumerate(listed):
        if number not in shown:
            rest.setdefault(each.id, []).append(each)
    lines = [finding_text(listed[number]) for number in sorted(shown)]
    for name, own in rest.items():
        hosts = named_nodes(sorted({host for each in own for host in each.hosts}))
        lines.append(f"and {len(own):,} more {name}{f', on {printable(hosts)}' if hosts else ''}\n")
    return "".join(lines)


def comparison_text(found: Comparison) -> str:
    parts = _headline(found), _figures_text(found), _settings_text(found), _findings_text(found.findings)
    return "\n".join(filter(None, parts))


@command(CompareOptions)
def compare(options: CompareOptions) -> int:
    """Say what has changed between two runs, benches, checks, inventories or burns, and what a loss went with."""
    answer = api.compare.with_options(options, print_new_findings)
    answer.write(comparison_text(answer.found))
    return int(answer.found.verdict in _BAD)
