"""The text of `linproof bench`."""

from collections.abc import Iterator, Sequence
from statistics import median_high

from linproof.benchmark.record import Bench, Rating, rating_of
from linproof.cli.check import counts_text, requirements_text
from linproof.cli.sweep_text import sweep_text
from linproof.cli.text import finding_text, table
from linproof.core.text import count_of, name_hosts, printable
from linproof.core.units import format_value
from linproof.workloads.measurement import Measurement
from linproof.workloads.peer_bandwidth import BOTH_WAYS, ONE_WAY, PeerBandwidth
from linproof.workloads.registry import WORKLOADS
from linproof.workloads.verdicts.records import Node, Verdict

_ANSWERS: dict[Rating, str] = {"failed": "No", "low": "Low", "unknown": "Not known", "good": "Yes"}
_NO_BASIS = "it has no floor in the policy, no reference and no peers"
_MOST_NODES = 4


def _title(made: Measurement) -> str:
    name = WORKLOADS[made.test].bench_name
    if made.ranks:
        return f"{name} {made.detail}, {count_of(made.ranks, 'rank')}"
    return f"{name} {made.variant.replace('-', ' ') if made.gpus[1:] else made.detail}".rstrip()


def _answer(verdicts: Sequence[Verdict]) -> str:
    """Return whether the worst of these figures is good, and by what standard."""
    worst = min(verdicts, key=lambda each: list(_ANSWERS).index(rating_of(each)))
    rating, made = rating_of(worst), worst.made
    if made.wrong:
        return "No: its data was wrong"
    if rating == "unknown":
        is_unshown = worst.outcome and worst.outcome.status == "not-shown"
        reason = worst.outcome.evidence if worst.outcome and is_unshown else WORKLOADS[made.test].shortfall(made)
        return f"Not known: {reason or _NO_BASIS}"
    floors = ((max(each.floor.warn or 0, each.floor.fail or 0), each.source) for each in worst.limits)
    standards = (f"floor {format_value(floor, made.unit)}, from {source}" for floor, source in floors)
    return f"{_ANSWERS[rating]}: {'; '.join(standards)}"


def _figures(bench: Bench) -> str:
    alike: dict[str, list[Verdict]] = {}
    for each in (each for each in bench.verdicts if each.made.value is not None):
        alike.setdefault(_title(each.made), []).append(each)
    rows = []
    for title, verdicts in alike.items():
        values, made = sorted(each.made.value or 0 for each in verdicts), verdicts[0].made
        watts = [each.made.conditions.watts for each in verdicts if each.made.conditions and each.made.conditions.watts]
        rows.append(
            {
                "workload": title,
                "measured": format_value(median_high(values), made.unit),
                "slowest": f"{format_value(values[0], made.unit)}, of {len(values):,}" if values[1:] else None,
                "power": f"{median_high(watts):.0f} W" if watts and made.digest else None,
                "is it good?": _answer(verdicts),
            }
        )
    heading = [name for name in next(iter(rows), ()) if any(row[name] for row in rows)]
    return table(heading, [[row[name] for name in heading] for row in rows], None) if rows else ""


def _cell(verdict: Verdict | None) -> str | None:
    if verdict is None or verdict.made.value is None:
        return None
    value = verdict.made.value / (1e3 if verdict.made.unit == "GFLOP/s" else 1)
    return f"{value:,.1f}" + "!" * bool(verdict.trouble)


def _tables_of(node: Node, verdicts: Sequence[Verdict]) -> Iterator[str]:
    """Yield the figures of each GPU of a node, and then the matrices of copies between them."""
    cells = {(_title(each.made), each.made.gpus): each for each in verdicts if each.made.value and not each.made.ranks}
    keys = sorted({key for _, gpus in cells for key in gpus}, key=lambda key: node.gpu(key).index)
    names = [f"GPU {node.gpu(key).index}" for key in keys]
    host = printable(node.host)
    if keys[1:] and (titles := dict.fromkeys(title for title, gpus in cells if len(gpus) == 1)):
        rows = [[title, *(_cell(cells.get((title, (key,)))) for key in keys)] for title in titles]
        yield f"Each GPU of {host}, in TFLOP/s or GB/s:\n" + table(["", *names], rows, None)
    for variant, words in ((ONE_WAY, "from the row's GPU to the column's"), (BOTH_WAYS, "each way, with both at once")):
        pairs = {each.made.gpus: each for each in cells.values() if each.made.variant == variant}
        pairs |= {pair[::-1]: each for pair, each in pairs.items() if variant == BOTH_WAYS}
        rows = [[names[row], *(_cell(pairs.get((key, other))) for other in keys)] for row, key in enumerate(keys)]
        if pairs:
            yield f"{PeerBandwidth.bench_name} on {host}, in GB/s {words}:\n" + table(["", *names], rows, None)


def _summary(bench: Bench) -> str:
    text = f"{bench.verdict.capitalize()}: {counts_text(bench.requirements, bench.findings)}"
    text += f", on {printable(name_hosts(list(bench.nodes)))}" if bench.nodes else ""
    halved = f" The nodes were halved in {count_of(bench.halving.rounds, 'round')}." if bench.halving else ""
    return f"{text}, with seed {bench.seed}.{halved}\n"


def bench_text(bench: Bench) -> str:
    """Return the sweeps, and then the figures and the verdict. With only collectives, the rest is `#` comments."""
    by_host: dict[str, list[Verdict]] = {}
    for each in bench.verdicts:
        by_host.setdefault(each.made.hosts[0], []).append(each)
    shown = [host for host, own in by_host.items() if len(by_host) == 1 or any(each.trouble for each in own)]
    unmet = [each for each in bench.requirements if each.status != "met"]
    parts = (
        *(text for host in shown[:_MOST_NODES] for text in _tables_of(bench.nodes[host], by_host[host])),
        _figures(bench),
        requirements_text(unmet) if unmet else "",
        "".join(map(finding_text, bench.findings)),
        _summary(bench),
    )
    text = "\n".join(filter(None, parts))
    swept = [each for each in bench.measurements if each.sweep and each.sweep.rows]
    widest = max((len(each.hosts) for each in swept), default=0)
    if swept and all(each.ranks for each in bench.measurements):
        text = "".join(f"# {line}".rstrip() + "\n" for line in text.splitlines())
    return "\n".join((*(sweep_text(each) for each in swept if len(each.hosts) == widest), text))
