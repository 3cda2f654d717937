"""`linproof report`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from linproof import __version__
from linproof.cli import options
from linproof.cli.outputs import Outputs, attempt_each
from linproof.cli.streams import put, writing_to

if TYPE_CHECKING:
    from linproof.burnin.report.report import Report


def give_report(outputs: Outputs, report: "Report") -> None:
    from linproof.burnin.report.document import report_document
    from linproof.burnin.report.page import report_page
    from linproof.cli.report_text import report_text

    outputs.give(
        report_text(report),
        json=lambda: report_document(report, __version__),
        html=lambda: report_page(report, __version__),
    )


def report(
    folders: Annotated[
        list[str],
        typer.Argument(metavar="DIR...", help="What `burn --out` wrote, the oldest first.", show_default=False),
    ],
    html: options.Html = None,
    learn: Annotated[
        str | None, typer.Option(metavar="POLICY", help="Write limits from the passing runs into this policy.")
    ] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="FILE", help="Judge by this policy. Default: each burn's own.")
    ] = None,
    json: options.Json = None,
) -> None:
    """Give the verdict on one burn or several, and the boards to pull."""
    from linproof.burnin.report import reading
    from linproof.burnin.store import campaign_file
    from linproof.cli.report_text import learned_text

    outputs = Outputs(policy, *map(campaign_file, folders), learn=learn, json=json, html=html)
    found = reading.read_report(folders, policy)

    def learn_limits() -> None:
        if learn is not None:
            with writing_to(learn):
                limits = reading.learn_into(learn, found)
            put(sys.stdout if outputs.shows_text else sys.stderr, learned_text(learn, limits))

    attempt_each(lambda: give_report(outputs, found), learn_limits)
    raise typer.Exit(int(found.verdict != "passed"))
