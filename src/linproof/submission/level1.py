"""The requirements of Level 1 in the EE HPC WG's Power Measurement Methodology, and the power that results."""

from collections.abc import Iterator, Sequence

from linproof.core.finding import Finding, Severity
from linproof.core.text import count_of, name_hosts
from linproof.hardware.power_average import EQUAL_SECONDS, PowerAverage
from linproof.hpl.result import Result
from linproof.policy.requirement import NOTHING, Outcome, Status, requirements_of, verdict_on
from linproof.results.own_json import with_watts
from linproof.submission.document import MeterAverage, SystemDescription, SystemPower
from linproof.submission.extrapolation import Sample, has_watts, logged_sample, node_sample
from linproof.submission.log_averages import average_of_meter
from linproof.submission.log_meters import read_meters
from linproof.submission.options import INCLUDED, SubmitOptions

_LEAST_SECONDS = 60
_LONGEST_INTERVAL_SHARE, _LONGEST_SAMPLE_SECONDS = 0.1, 1.0
_MOST_ERROR_PERCENT = 5
_ENOUGH_WATTS, _LEAST_WATTS, _LEAST_NODES, _LEAST_SHARE = 40e3, 2e3, 15, 0.1
# The methodology asks for constant intervals and gives no tolerance, though its own example lacks a few readings.
_MOST_MISSING_SHARE = 0.01
# CPUs, memory and fans add more than this to the GPU boards, so a lower power is not that of whole nodes.
_LEAST_OVER_BOARDS = 1.05
_SYSTEM = "the system"
_CHECK_THE_LOG = "Check --time-zone and --clock-offset. If the meter began a new file, join the two: cat A B > LOG"


def format_watts(watts: float) -> str:
    return f"{watts / 1e3:,.3f} kW" if watts >= 1e3 else f"{watts:.1f} W"


def _judged(
    name: str, required: str, measured: str | None, is_met: bool | None, evidence: str, fix: str, subject: str = _SYSTEM
) -> Outcome:
    """`is_met` is None for what is not shown. `evidence` and `fix` are for a requirement that is not met."""
    status: Status = "not-shown" if is_met is None else "met" if is_met else "failed"
    return Outcome(name, subject, status, required, measured or NOTHING, "" if is_met else evidence, command=fix)


def _subject(meter: MeterAverage) -> str:
    return f"{meter.source}, {meter.name}"


def _spacing(meter: MeterAverage, average: PowerAverage, seconds: float) -> Iterator[Outcome]:
    longest, most = average.longest_interval, _LONGEST_INTERVAL_SHARE * seconds
    is_slow = average.interval > most + EQUAL_SECONDS
    yield _judged(
        "reading-interval",
        f"at most {most:.1f} s",
        f"{longest:g} s",
        longest <= most + EQUAL_SECONDS,
        f"It has {longest:g} s without a new reading, which is over a tenth of the solve.",
        "Log more often, or run a larger N." if is_slow else _CHECK_THE_LOG,
        _subject(meter),
    )
    missing, most = average.missing_seconds, _MOST_MISSING_SHARE * seconds
    yield _judged(
        "gaps",
        f"at most {most:.1f} s",
        f"{missing:g} s",
        missing <= most + EQUAL_SECONDS,
        f"It lacks readings for {missing:g} s, which is over {_MOST_MISSING_SHARE:.0%} of the solve.",
        "Log the whole solve at a constant interval. An energy counter loses nothing in a gap.",
        _subject(meter),
    )


def _meter_quality(meter: MeterAverage, options: SubmitOptions) -> Iterator[Outcome]:
    sampling = options.meter_sampling or meter.sample_seconds
    yield _judged(
        "meter-sampling",
        "at most 1 s",
        f"{sampling:g} s" if sampling else None,
        sampling <= _LONGEST_SAMPLE_SECONDS if sampling else None,
        "It samples less than once a second." if sampling else "Its readings do not show how often it samples.",
        "Use another meter." if sampling else "Take it from the meter's manual, as in --meter-sampling 1s.",
        _subject(meter),
    )
    error = meter.accuracy_percent if options.meter_accuracy is None else options.meter_accuracy
    required, rounding = f"at most {_MOST_ERROR_PERCENT}%", meter.rounding_percent
    if error is None and rounding <= _MOST_ERROR_PERCENT:
        fix = "Take it from the meter's manual, as in --meter-accuracy 1."
        yield _judged("meter-accuracy", required, None, None, "Its error is not known.", fix, _subject(meter))
        return
    total = (error or 0) + rounding
    evidence = f"Its error is {total:.3g}%" + (
        f", of which {rounding:.3g}% is a step of its counter." if rounding else "."
    )
    fix = "Use a column of power, or run a larger N." if rounding else "Use a more exact meter."
    yield _judged(
        "meter-accuracy", required, f"{total:.3g}%", total <= _MOST_ERROR_PERCENT, evidence, fix, _subject(meter)
    )


def _clock(meter: MeterAverage) -> Outcome:
    offset = meter.likely_clock_offset
    evidence = (
        f"Its load seems to be {abs(offset or 0):,.0f} s {'later' if (offset or 0) > 0 else 'earlier'} than the solve."
    )
    fix = (
        "Check --time-zone, and compare the meter's clock with the first node's. "
        f"Give the difference, as in --clock-offset {offset or 0:.0f}s, or 0 if they agree."
    )
    measured, is_met = ("no sign of an offset", True) if offset is None else (f"load {offset:+,.0f} s away", None)
    return _judged("meter-clock", "the run's time", measured, is_met, evidence, fix, _subject(meter))


def _share_of_nodes(sample: Sample, system: SystemDescription) -> Outcome:
    name, required = "nodes-measured", "all; 40 kW; or 15, 2 kW and a tenth"
    if sample.nodes is None:
        fix = "Add --measured-nodes all, or their number."
        return _judged(name, required, None, None, "It is not known how many nodes the logs measure.", fix)
    watts, measured = sample.watts or 0, f"{sample.nodes:,} of {system.nodes:,}"
    if system.node_types[1:] and sample.least_share < _LEAST_SHARE:
        evidence = f"It has {len(system.node_types)} types of node, and a tenth of each is not shown to be measured."
        return _judged(name, required, measured, False, evidence, "Measure all nodes.")
    is_sample = sample.nodes >= _LEAST_NODES and watts >= _LEAST_WATTS and sample.least_share >= _LEAST_SHARE
    evidence = f"Only {measured} nodes, with {format_watts(watts)}, are measured."
    fix = "Measure all nodes, or 40 kW, or at least 15 nodes that draw 2 kW and are a tenth of all."
    is_met = sample.nodes == system.nodes or watts >= _ENOUGH_WATTS or is_sample
    return _judged(name, required, measured, is_met, evidence, fix)


def _whole_nodes(watts: float, boards: float) -> Outcome:
    beside = f", and their GPU boards alone drew {format_watts(boards)}" if boards else ""
    evidence = f"The meters give {format_watts(watts)} for all nodes{beside}."
    fix = "Measure whole nodes, on all their feeds. Check --unit, --measured-nodes and --time-zone."
    required = f"over {format_watts(_LEAST_OVER_BOARDS * boards)}"
    return _judged("whole-nodes", required, format_watts(watts), watts > _LEAST_OVER_BOARDS * boards, evidence, fix)


def _statements(options: SubmitOptions, system: SystemDescription) -> Iterator[Outcome]:
    """Judge what no meter can show, and so the site must state."""
    network, loss = options.interconnect, options.conversion_loss
    measured = "in the logs" if network == INCLUDED else "none: one node" if system.nodes == 1 else None
    if isinstance(network, float):
        measured = f"estimated: {format_watts(network)}"
    evidence = "The power of the network's switches is not known."
    fix = "Give their highest specified power, as in --interconnect 1.5kW, or --interconnect included if it is logged."
    yield _judged("interconnect", "measured or estimated", measured, True if measured else None, evidence, fix)
    measured = None if loss is None else f"{loss:g}% added" if loss else "none: meters upstream"
    evidence = "It is not known whether the meters are upstream of the power supplies."
    fix = "Add --conversion-loss 0 if they are, as a PDU is. Otherwise give the supplies' loss from their data sheet."
    yield _judged("conversion-loss", "measured or modelled", measured, True if measured else None, evidence, fix)


def _requirements(
    meters: Sequence[MeterAverage], sample: Sample, result: Result, system: SystemDescription, options: SubmitOptions
) -> Iterator[Outcome]:
    seconds = result.seconds
    evidence, is_met = f"The timed solve took {seconds:.4g} s, and Level 1 needs a minute.", seconds >= _LEAST_SECONDS
    yield _judged("core-phase", "at least 60 s", f"{seconds:,.1f} s", is_met, evidence, "Run a larger N: --size max")
    if not meters:
        evidence = "No node's own meter gave readings, and no log is named. The GPU boards' power is not the system's."
        yield _judged("readings", "in the solve", None, None, evidence, "Add the log of a PDU or meter: --power LOG")
        return
    for meter in meters:
        count = count_of(meter.average.readings, "reading") if meter.average else None
        evidence = meter.error or "Its average is not a power."
        yield _judged("readings", "in the solve", count, has_watts(meter), evidence, _CHECK_THE_LOG, _subject(meter))
        if meter.average:
            yield from _spacing(meter, meter.average, seconds)
            yield from _meter_quality(meter, options)
            yield from [_clock(meter)] if options.power else []
    if sample.watts is not None:
        yield _share_of_nodes(sample, system)
    # Without the boards' power there is nothing to compare, unless the meters give none at all.
    if (watts := sample.all_nodes_watts) is not None and ((boards := _boards_watts(result)) or not watts):
        yield _whole_nodes(watts, boards)
    yield from _statements(options, system)


def _boards_watts(result: Result) -> float:
    """Return the power of the GPU boards, as far as it is known."""
    return with_watts(result).watts or sum(gpu.watts or 0 for gpu in result.gpus)


def _findings(judged: Sequence[Outcome], severity: Severity) -> list[Finding]:
    """Return one finding for each requirement that is not met, with the evidence of its first subject."""
    unmet: dict[tuple[str, str], list[Outcome]] = {}
    for each in judged:
        if each.status != "met":
            unmet.setdefault((each.name, each.status), []).append(each)
    return [
        Finding(
            f"power-{name}",
            severity,
            first.subject + (f" and {count_of(len(others), 'other meter')}" if others else ""),
            first.evidence,
            first.command,
        )
        for (name, _), (first, *others) in unmet.items()
    ]


def _notes(unused: Sequence[MeterAverage], sample: Sample, system: SystemDescription) -> Iterator[Finding]:
    if unused:
        evidence = f"The node's own meter is left out. {unused[0].error or 'Its average is not a power.'}"
        yield Finding("node-meter-unused", "warn", name_hosts([each.source for each in unused]), evidence)
    if sample.nodes and sample.nodes < system.nodes and sample.all_nodes_watts:
        evidence = f"Its power is extrapolated from {sample.nodes:,} of {system.nodes:,} nodes."
        fix = "Level 1 asks that they were chosen at random, as whole chassis."
        yield Finding("power-extrapolated", "info", _SYSTEM, evidence, fix)


def system_power(
    result: Result, system: SystemDescription, options: SubmitOptions
) -> tuple[SystemPower, list[Finding]]:
    """Find the power from the logs, or else from the nodes' own meters. Raises UsageError if a log cannot be read."""
    start = result.started or 0
    if options.power:
        meters = used = [average_of_meter(each, start, start + result.seconds) for each in read_meters(options)]
        sample = logged_sample(used, system, options.measured_nodes)
    else:
        meters = [
            MeterAverage(each.host, each.meter, each.average, each.error, each.accuracy_percent, each.sample_seconds)
            for each in result.node_power
        ]
        used = list(filter(has_watts, meters))
        sample = node_sample(used, system)
    judged = list(_requirements(used, sample, result, system, options))
    requirements = requirements_of(judged)
    is_whole = all(each.status == "met" for each in requirements if each.name == "whole-nodes")
    nodes, loss = sample.all_nodes_watts if is_whole else None, options.conversion_loss
    lost = None if nodes is None or loss is None else nodes * loss / (100 - loss)
    network = options.interconnect if isinstance(options.interconnect, float) else None
    power = SystemPower(
        verdict_on(requirements),
        tuple(requirements),
        tuple(meters),
        sample.watts,
        sample.nodes,
        nodes,
        lost,
        network,
        None if nodes is None else nodes + (lost or 0) + (network or 0),
        _boards_watts(result) or None,
    )
    unused = [] if options.power else [each for each in meters if not has_watts(each)]
    # The TOP500 takes a run without power, so that fails only where the user has asked for it.
    return power, [*_findings(judged, "fail" if options.asks_for_power else "warn"), *_notes(unused, sample, system)]
