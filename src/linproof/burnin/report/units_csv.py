"""A report's units as CSV: one row for each GPU, or for a node that has none."""

from linproof.backends.comm.collective import OPERATIONS
from linproof.burnin.loads import Load, Scope
from linproof.burnin.log import grouped
from linproof.burnin.report.figures import Figures, Series
from linproof.burnin.report.refinement import Refinement
from linproof.burnin.report.report import Report
from linproof.core.garbage import without_full_collections
from linproof.core.spreadsheets import csv_kind, csv_text
from linproof.hardware.precision import PRECISIONS

_OF_SUMMARY = (
    *("host", "gpu", "state", "model", "serial", "uuid", "pci_address", "power_limit_watts"),
    *("load", "n", "runs", "rate", "of_median", "temperature", "watts", "clock_mhz"),
)
# Named after the policy's keys for their floors. A unit has the first of a column's series that it has run.
_FIGURES = {
    "linpack_gflops": (Series(Load.GPU),),
    **{f"gemm_{each}_gflops": (Series(Load.GEMM, each), Series(Load.CPU_GEMM, each)) for each in PRECISIONS},
    "memory_bandwidth": (Series(Load.GPU_MEMORY), Series(Load.CPU_MEMORY)),
    "host_bandwidth": (Series(Load.HOST),),
    "peer_bandwidth": (Series(Load.PEER),),
    "node_linpack_gflops": (Series(Load.NODE),),
    "cpu_linpack_gflops": (Series(Load.CPU),),
    **{f"{each.replace('-', '_')}_bandwidth": (Series(Load.NODE_COLLECTIVES, each),) for each in OPERATIONS},
}
_MIXED = Series(Load.GPU_MIXED), Series(Load.CPU_MIXED)
_OF_MIXED = ("hpl_mxp_gflops", "hpl_mxp_lu_gflops", "hpl_mxp_iterations")
COLUMNS = (*_OF_SUMMARY, *_FIGURES, "link_bandwidth", "findings", "pull", "replaced_serial", *_OF_MIXED)
UNITS_CSV = csv_kind("the CSV of `linproof burn` or `report`", COLUMNS)


def _rounded(value: object) -> object:
    return float(f"{value:.6g}") if isinstance(value, float) else value


@without_full_collections()
def units_csv(report: Report) -> str:
    figures, pulled = Figures(report), {(each.host, each.gpu) for each in report.to_pull}
    replaced = {each.new_uuid: each.old_serial or each.old_uuid for each in report.replacements}
    faults = (each for each in report.findings if each.finding.severity != "info")
    findings = grouped((((host, each.gpu), each.finding.id) for each in faults for host in each.hosts), lambda x: x[0])
    rows = []
    for name, unit in report.units.items():
        node, row = (unit.host, None), [getattr(unit, column) for column in _OF_SUMMARY]
        for choices in _FIGURES.values():
            own = (figures.of(each, name if each.load.scope is Scope.GPU else node) for each in choices)
            row.append(next((each.rate for each in own if each), None))
        ports = figures.ports.get(unit.host, {})
        row.append(min((each.rate for port, each in ports.items() if port is not None), default=None))
        ids = dict.fromkeys(kind for key in (name, node) for _, kind in findings.get(key, ()))
        row += " ".join(ids), (unit.host, unit.gpu) in pulled, replaced.get(unit.uuid or "")
        row.append(next((figure.rate for each in _MIXED if (figure := figures.of(each, name))), None))
        row += figures.refinements.get(name, Refinement())
        rows.append(list(map(_rounded, row)))
    return csv_text(COLUMNS, rows)
