"""`linproof submit`."""

from collections.abc import Iterable, Iterator

from linproof import api
from linproof.cli.parameters import command
from linproof.cli.streams import print_new_findings
from linproof.cli.text import finding_text, table
from linproof.core.finding import failures
from linproof.core.text import count_of, printable
from linproof.policy.requirement import TABLE_HEADING, table_row
from linproof.submission.document import MeterAverage, SubmitDocument, SystemDescription, SystemPower
from linproof.submission.level1 import format_watts
from linproof.submission.log_averages import utc
from linproof.submission.options import SubmitOptions

_MOST_METERS = 16
_Line = tuple[str, str | None]


def _section(headline: str, lines: Iterable[_Line]) -> str:
    return f"{headline}\n" + "".join(f"  {label:<17}{printable(text)}\n" for label, text in lines if text)


def _tflops(gflops: float) -> str:
    """Format a rate in the unit of the form."""
    return f"{gflops / 1e3:,.3f} TFLOP/s" if gflops >= 1e3 else f"{gflops / 1e3:.4g} TFLOP/s"


def _system_lines(system: SystemDescription) -> Iterator[_Line]:
    for each in system.node_types:
        cores, memory = each.cores and count_of(each.cores, "core"), each.memory_gib and f"{each.memory_gib:,.0f} GiB"
        parts = each.server, each.processor, cores, memory, each.accelerator, each.adapters
        yield count_of(len(each.hosts), "node"), "; ".join(part for part in parts if part) or "not recorded"
    yield "CPU cores", f"{system.cores:,}" if system.cores else None
    yield "Accelerators", f"{system.accelerators:,}" if system.accelerators else None
    yield "Memory", f"{system.memory_gib:,.0f} GiB" if system.memory_gib else None
    yield "Linux", system.kernel
    yield "GPU driver", system.gpu_driver
    yield "MPI", system.mpi_library
    yield "Math library", system.math_library


def _top500_lines(document: SubmitDocument) -> Iterator[_Line]:
    rmax, rpeak, start, seconds = document.rmax_gflops or 0, document.rpeak_gflops, document.started, document.seconds
    yield "Rmax", _tflops(rmax) + (f", {rmax / rpeak:.1%} of Rpeak" if rpeak else "")
    yield "Rpeak", f"{_tflops(rpeak)}, from the GPUs' data sheets" if rpeak else "not known"
    yield "Nmax", f"{document.nmax:,}"
    yield "Residual", f"{document.residual:.3g}"
    if start and seconds:
        yield "Timed solve", f"{seconds:,.2f} s, from {utc(start)} to {utc(start + seconds)} UTC"
    yield from _system_lines(document.system) if document.system else ()
    yield "To fill in", ", ".join(document.to_fill_in)


def _power_lines(document: SubmitDocument, power: SystemPower) -> Iterator[_Line]:
    def shown(watts: float | None, words: str = "") -> str | None:
        return format_watts(watts) + words if watts else None

    yield "Power", shown(document.watts)
    yield "Efficiency", f"{document.gflops_per_watt:.3f} GFLOP/s per watt" if document.gflops_per_watt else None
    nodes = f", on {count_of(power.measured_nodes, 'node')}" if power.measured_nodes else ""
    yield "Measured", shown(power.measured_watts, nodes)
    yield "All nodes", shown(power.nodes_watts, ", extrapolated") if power.nodes_watts != power.measured_watts else None
    yield "Conversion loss", shown(power.conversion_loss_watts, ", as stated")
    yield "Interconnect", shown(power.interconnect_watts, ", as stated")
    if not document.watts:
        yield "Sum so far", shown(power.total_watts, ", which is not a figure to submit")
    yield "GPU boards", shown(power.gpu_boards_watts, ", which is only a part of the system's power")


def _meter_row(meter: MeterAverage) -> tuple[object, ...]:
    if (average := meter.average) is None:
        return meter.source, meter.name, None, None, None, None
    seconds = (f"{each:g} s" for each in (average.interval, average.missing_seconds))
    return meter.source, meter.name, format_watts(average.watts), f"{average.readings:,}", *seconds


def _green500_parts(document: SubmitDocument, power: SystemPower) -> Iterator[str]:
    headlines = {"passed": "meets", "failed": "does not meet", "incomplete": "is not shown to meet"}
    yield _section(f"Green500: the power {headlines[power.verdict]} Level 1.", _power_lines(document, power))
    if power.meters:
        heading = ("source", "meter", "mean", "readings", "every", "missing")
        yield table(heading, list(map(_meter_row, power.meters)), _MOST_METERS)
        yield table(TABLE_HEADING, list(map(table_row, power.requirements)))


def submission_text(document: SubmitDocument) -> str:
    parts = ["TOP500: the run does not qualify.\n"]
    if document.power:
        parts = [_section("TOP500: the run qualifies.", _top500_lines(document))]
        parts += _green500_parts(document, document.power)
    return "\n".join(filter(None, (*parts, "".join(map(finding_text, document.findings)))))


@command(SubmitOptions)
def submit(options: SubmitOptions) -> int:
    """Give a run's figures for the TOP500 and the Green500, or say why it does not qualify. It sends nothing."""
    answer = api.submit.with_options(options, print_new_findings)
    answer.write(submission_text(answer.found))
    return int(bool(failures(answer.found.findings)))
