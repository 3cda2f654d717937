"""A report as JSON."""

from typing import Any

from msgspec.structs import asdict

from linproof.burnin.analysis.coverage import is_finished
from linproof.burnin.analysis.interruptions import interruptions_of
from linproof.burnin.report.boards import Board
from linproof.burnin.report.chapter import CampaignReport
from linproof.burnin.report.report import Report
from linproof.core.files import document

_OF_A_BOARD = ("host", "gpu", "model", "serial", "uuid", "pci_address")


def _campaign(chapter: CampaignReport) -> dict[str, Any]:
    log, campaign = chapter.log, chapter.log.campaign
    return {
        "id": campaign.id,
        "folder": log.folder,
        "started": campaign.started,
        "duration": campaign.duration,
        "seconds": log.spent,
        "finished": is_finished(log),
        "interruptions": [each._asdict() for each in interruptions_of(log)],
        "command": campaign.command,
        "runs": len(log.works),
        "loads": chapter.loads,
        "configurations": chapter.configurations,
    }


def _board(board: Board) -> dict[str, Any]:
    kept = ("host", "gpu", "state", "n", "rate")
    history = [
        {"campaign": stay.chapter.log.campaign.id, **{key: getattr(stay.tally, key) for key in kept}} for stay in board
    ]
    return {"uuid": board[-1].tally.uuid, "serial": board[-1].tally.serial, "history": history}


def report_document(report: Report, version: str) -> str:
    return document(
        version=version,
        verdict=report.verdict,
        requirements=report.requirements,
        pull=[
            {**{key: getattr(board, key) for key in _OF_A_BOARD}, "reasons": [each.id for each in findings]}
            for board, findings in report.to_pull
        ],
        findings=[{**asdict(blame.finding), "hosts": blame.hosts, "uuid": blame.gpu} for blame in report.blames],
        campaigns=list(map(_campaign, report.chapters)),
        units=list(report.units.values()),
        boards=list(map(_board, report.boards)),
    )
