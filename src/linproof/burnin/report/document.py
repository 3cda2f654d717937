"""A report as JSON."""

import msgspec
from msgspec.structs import asdict

from linproof.burnin.analysis.interruptions import Interruption, interruptions_of
from linproof.burnin.analysis.judge import State
from linproof.burnin.report.history import Board
from linproof.burnin.report.policies import FloorSource, floor_sources
from linproof.burnin.report.replacements import Replacement
from linproof.burnin.report.report import BoardToPull, Report
from linproof.burnin.report.sign_off import AttemptSummary, Contract, attempts_of
from linproof.burnin.report.summaries import CampaignReport, Configuration, LoadSummary, UnitSummary
from linproof.core.files import Document
from linproof.core.finding import Finding
from linproof.core.garbage import without_full_collections
from linproof.policy.requirement import FinalVerdict, Requirement
from linproof.policy.site import Policy


class BurnFinding(Finding, frozen=True, kw_only=True):
    """A finding of a burn, with the nodes and the GPU that it is about."""

    hosts: tuple[str, ...]
    uuid: str | None


class CampaignSummary(msgspec.Struct, frozen=True):
    id: str
    folder: str
    started: float
    duration: float
    # The time under load.
    seconds: float
    finished: bool
    command: tuple[str, ...]
    runs: int
    loads: tuple[LoadSummary, ...]
    configurations: tuple[Configuration, ...]
    interruptions: tuple[Interruption, ...] = ()
    workloads: tuple[str, ...] = ()
    attempts: tuple[AttemptSummary, ...] = ()
    # The policy that it is judged by, and its file if `report --policy` has named one.
    policy: Policy | None = None
    policy_file: str | None = None


class BoardInCampaign(msgspec.Struct, frozen=True):
    campaign: str
    host: str
    gpu: int | None
    state: State
    n: int | None
    rate: float | None


class BoardHistory(msgspec.Struct, frozen=True):
    uuid: str | None
    serial: str | None
    history: tuple[BoardInCampaign, ...]


class ReportDocument(Document, frozen=True, kw_only=True):
    COMMANDS = "`linproof burn` or `report`"
    OPTIONAL_KEYS = ("requirements", "replaced", "floors", "site", "order", "vendor")

    verdict: FinalVerdict
    requirements: tuple[Requirement, ...]
    pull: tuple[BoardToPull, ...]
    findings: tuple[BurnFinding, ...]
    campaigns: tuple[CampaignSummary, ...]
    units: tuple[UnitSummary, ...]
    boards: tuple[BoardHistory, ...]
    replaced: tuple[Replacement, ...] = ()
    floors: tuple[FloorSource, ...] = ()
    site: str | None = None
    order: str | None = None
    vendor: str | None = None


def _summary(burn: CampaignReport) -> CampaignSummary:
    log, campaign = burn.log, burn.log.campaign
    return CampaignSummary(
        campaign.id,
        log.folder,
        campaign.started,
        campaign.duration,
        log.spent,
        log.is_finished,
        campaign.command,
        len(log.runs),
        tuple(burn.loads),
        tuple(burn.configurations),
        tuple(interruptions_of(log)),
        () if campaign.command else campaign.workloads,
        tuple(attempts_of(log)),
        campaign.policy,
        log.policy_file,
    )


def _history(board: Board) -> BoardHistory:
    units = ((each.burn.log.campaign.id, each.summary) for each in board)
    history = tuple(BoardInCampaign(name, unit.host, unit.gpu, unit.state, unit.n, unit.rate) for name, unit in units)
    return BoardHistory(board[-1].summary.uuid, board[-1].summary.serial, history)


@without_full_collections()
def report_document(report: Report, contract: Contract | None = None) -> ReportDocument:
    findings = (BurnFinding(**asdict(each.finding), hosts=each.hosts, uuid=each.gpu) for each in report.findings)
    return ReportDocument(
        findings=tuple(findings),
        verdict=report.verdict,
        requirements=tuple(report.requirements),
        pull=tuple(report.to_pull),
        campaigns=tuple(map(_summary, report.burns)),
        units=tuple(report.units.values()),
        boards=tuple(map(_history, report.boards)),
        replaced=tuple(report.replacements),
        floors=tuple(floor_sources(report)),
        **asdict(contract or Contract()),
    )
