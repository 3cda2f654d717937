"""The answer of `linproof submit`."""

import math

from linproof.core.finding import Finding
from linproof.core.units import format_rate
from linproof.hpl.result import Result
from linproof.submission.document import SubmitDocument
from linproof.submission.level1 import system_power
from linproof.submission.options import SubmitOptions
from linproof.submission.run_file import qualifying_result, read_run
from linproof.submission.system import describe_system, fields_to_fill_in


def _why_no_rpeak(result: Result) -> Finding | None:
    """Return why the peak in the GPUs' data sheets is not this result's Rpeak, or None if it is."""
    peak = result.peak_gflops
    if not result.gpus:
        evidence = "A run records no peak for CPUs."
    elif not (peak and math.isfinite(peak)):
        evidence = "The FP64 peak of these GPUs is not known."
    elif result.cpu_share:
        evidence = f"The CPUs took part, so their peak must be added to the GPUs' {format_rate(peak)}."
    elif result.gflops > peak:
        evidence = f"Rmax is above the {format_rate(peak)} of the GPUs' data sheets, so their clocks were higher."
    else:
        return None
    return Finding("rpeak-unknown", "warn", "Rpeak", evidence, "Multiply cores, clock and FP64 operations per cycle.")


def submission(options: SubmitOptions) -> SubmitDocument:
    assert options.run is not None
    run = read_run(options.run)
    result, findings = qualifying_result(run, options.run)
    if result is None:
        return SubmitDocument(findings=tuple(findings), qualifies=False)
    system, no_rpeak = describe_system(run, result), _why_no_rpeak(result)
    power, power_findings = system_power(result, system, options)
    rpeak = None if no_rpeak else result.peak_gflops
    watts = power.total_watts if power.verdict == "passed" else None
    return SubmitDocument(
        findings=(*findings, *filter(None, [no_rpeak]), *power_findings),
        qualifies=True,
        rmax_gflops=result.gflops,
        rpeak_gflops=rpeak,
        nmax=result.n,
        started=result.started,
        seconds=result.seconds,
        residual=result.residual,
        system=system,
        to_fill_in=fields_to_fill_in(system, rpeak),
        watts=watts,
        gflops_per_watt=result.gflops / watts if watts else None,
        power=power,
    )
