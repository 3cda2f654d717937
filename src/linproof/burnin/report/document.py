"""A report as JSON."""

import msgspec
from msgspec.structs import asdict

from linproof.burnin.analysis.coverage import is_finished
from linproof.burnin.analysis.interruptions import Interruption, interruptions_of
from linproof.burnin.analysis.judge import State
from linproof.burnin.report.boards import Board
from linproof.burnin.report.chapter import CampaignReport
from linproof.burnin.report.report import Report
from linproof.burnin.report.tallies import Configuration, LoadTally, UnitTally
from linproof.core.files import Document
from linproof.core.finding import Finding
from linproof.policy.requirement import FinalVerdict, Requirement


class BurnFinding(Finding, frozen=True, kw_only=True):
    """A finding of a burn, with the nodes and the GPU that it is about."""

    hosts: tuple[str, ...]
    uuid: str | None


class BoardToPull(msgspec.Struct, frozen=True):
    host: str
    gpu: int | None
    model: str | None
    serial: str | None
    uuid: str | None
    pci_address: str | None
    # The ids of the findings.
    reasons: tuple[str, ...]


class CampaignSummary(msgspec.Struct, frozen=True):
    id: str
    folder: str
    started: float
    duration: float
    # Under load.
    seconds: float
    finished: bool
    command: tuple[str, ...]
    runs: int
    loads: tuple[LoadTally, ...]
    configurations: tuple[Configuration, ...]
    interruptions: tuple[Interruption, ...] = ()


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
    OPTIONAL_KEYS = ("requirements",)

    verdict: FinalVerdict
    requirements: tuple[Requirement, ...]
    pull: tuple[BoardToPull, ...]
    findings: tuple[BurnFinding, ...]
    campaigns: tuple[CampaignSummary, ...]
    units: tuple[UnitTally, ...]
    boards: tuple[BoardHistory, ...]


def _summary(chapter: CampaignReport) -> CampaignSummary:
    log, campaign = chapter.log, chapter.log.campaign
    return CampaignSummary(
        campaign.id,
        log.folder,
        campaign.started,
        campaign.duration,
        log.spent,
        is_finished(log),
        campaign.command,
        len(log.works),
        tuple(chapter.loads),
        tuple(chapter.configurations),
        tuple(interruptions_of(log)),
    )


def _history(board: Board) -> BoardHistory:
    history = tuple(
        BoardInCampaign(stay.chapter.log.campaign.id, unit.host, unit.gpu, unit.state, unit.n, unit.rate)
        for stay in board
        for unit in [stay.tally]
    )
    return BoardHistory(board[-1].tally.uuid, board[-1].tally.serial, history)


def report_document(report: Report) -> ReportDocument:
    return ReportDocument(
        findings=tuple(BurnFinding(**asdict(each.finding), hosts=each.hosts, uuid=each.gpu) for each in report.blames),
        verdict=report.verdict,
        requirements=tuple(report.requirements),
        pull=tuple(
            BoardToPull(
                each.host,
                each.gpu,
                each.model,
                each.serial,
                each.uuid,
                each.pci_address,
                tuple(finding.id for finding in findings),
            )
            for each, findings in report.to_pull
        ),
        campaigns=tuple(map(_summary, report.chapters)),
        units=tuple(report.units.values()),
        boards=tuple(map(_history, report.boards)),
    )
