"""A burn as a side: its folder, or the JSON of `burn` or `report`, which has fewer figures."""

from collections.abc import Iterator

import msgspec

from linproof.burnin.log import Log
from linproof.burnin.report.comparable import COMPARED_LOADS, figures_of, kind_of
from linproof.burnin.report.document import BurnFinding, CampaignSummary, report_document
from linproof.burnin.report.report import read_report
from linproof.burnin.report.summaries import UnitSummary
from linproof.changes.records import Extent, Figure
from linproof.comparison.side import Side, is_a_rate
from linproof.hardware.recorded import RECORDED_LABELS, RecordedGpu, RecordedNode, recorded_node
from linproof.policy.requirement import FinalVerdict
from linproof.results.documents import Parsed

_NAMES = {label.lower(): name for name, label in RECORDED_LABELS.items()}
# The units give these for each board.
_OF_BOARDS = ("GPUs", "Power limit")


class _Report(msgspec.Struct, frozen=True):
    version: str
    verdict: FinalVerdict
    findings: tuple[BurnFinding, ...]
    campaigns: tuple[CampaignSummary, ...]
    units: tuple[UnitSummary, ...]


def _node_in(log: Log, host: str) -> RecordedNode:
    """Return a node as the burn began, or as it ended if a board was replaced in between."""
    first, latest = log.first[host].machine, log.latest[host].machine
    has_new = {gpu.uuid for gpu in latest.gpus if gpu.uuid} - {gpu.uuid for gpu in first.gpus}
    return recorded_node(host, latest if has_new else first)


def folder_side(folder: str) -> Side:
    report = read_report([folder], None)
    [burn] = report.burns
    log, campaign = burn.log, burn.log.campaign
    return Side(
        folder,
        "burn",
        campaign.version,
        campaign.started,
        nodes={host: _node_in(log, host) for host in log.first},
        silent=set(campaign.hosts).difference(log.first),
        figures=list(figures_of(burn, *COMPARED_LOADS)),
        verdict=report.verdict,
        findings=[each.finding for each in report.findings],
    )


def folder_as_json(folder: str) -> Parsed:
    """Return the JSON of a burn's folder, for comparing it with another burn's JSON."""
    report = read_report([folder], None)
    fields = msgspec.to_builtins(report_document(report)) | {"version": report.burns[0].log.campaign.version}
    return Parsed(folder, "burn", fields)


def _nodes(report: _Report) -> dict[str, RecordedNode]:
    kinds = (each for campaign in report.campaigns for each in campaign.configurations)
    facts = {host: each.facts for each in kinds for host in each.hosts}
    gpus: dict[str, list[RecordedGpu]] = {host: [] for host in facts}
    for unit in (each for each in report.units if each.uuid or each.gpu is not None):
        limit = {"power-limit": f"{unit.power_limit_watts:.0f} W"} if unit.power_limit_watts else {}
        gpu = RecordedGpu(unit.gpu, unit.model, unit.uuid, unit.serial, unit.pci_address, limit)
        gpus.setdefault(unit.host, []).append(gpu)

    def settings(host: str) -> dict[str, str]:
        own = facts.get(host, {}).items()
        return {_NAMES.get(label.lower(), label): text for label, text in own if label not in _OF_BOARDS}

    return {host: RecordedNode(host, settings(host), tuple(own)) for host, own in gpus.items()}


def _figures(report: _Report) -> Iterator[Figure]:
    """Yield each unit's main load, and the median over all units of each other load."""
    for unit in report.units:
        if unit.load and unit.rate and is_a_rate(unit.rate):
            kind = kind_of(unit.load, "", unit.model or "", unit.n)
            gpus = (unit.uuid or str(unit.gpu),) if kind.extent == "gpu" else ()
            state = unit.watts, unit.clock_mhz, unit.temperature
            yield Figure(kind, (unit.host,), gpus, unit.rate, max(unit.runs, 1), None, "", 1, *state)
    # The medians of several campaigns are of different nodes, or of different times.
    main_loads, campaigns = {unit.load for unit in report.units}, () if report.campaigns[1:] else report.campaigns
    for campaign in campaigns:
        hosts = tuple(sorted({unit.host for unit in report.units}))
        for each in campaign.loads if hosts else ():
            if each.load in COMPARED_LOADS and each.load not in main_loads and each.median and is_a_rate(each.median):
                kind = kind_of(each.load, each.variant, each.hardware, each.n)
                extent: Extent = "hosts" if kind.extent == "hosts" else "all-gpus"
                parameters = {**dict(kind.parameters), "hardware": each.hardware, "median of": f"{each.units:,}"}
                kind = kind._replace(parameters=tuple(item for item in parameters.items() if item[1]), extent=extent)
                yield Figure(kind, hosts, (), each.median, max(each.runs, 1))


def json_side(document: Parsed) -> Side:
    report: _Report = document.convert(_Report)
    nodes = _nodes(report)
    return Side(
        document.file,
        "burn",
        report.version,
        max((each.started for each in report.campaigns), default=None),
        nodes=nodes,
        silent={unit.host for unit in report.units}.difference(nodes),
        figures=list(_figures(report)),
        verdict=report.verdict,
        findings=list(report.findings),
    )
