"""A report as one HTML page that needs no other file, no network and no script."""

import logging
import re
import shlex
from typing import BinaryIO

from linproof.burnin.report import tables
from linproof.burnin.report.report import Report
from linproof.core.finding import Finding
from linproof.core.overwriting import Kind, first_bytes, last_bytes
from linproof.core.text import escaped, name_subjects
from linproof.core.units import format_seconds
from linproof.core.version import __version__
from linproof.policy.requirement import TABLE_HEADING, table_row


def report_page(report: Report) -> str:
    # Where the home is read-only it warns of its cache, which only makes it start sooner.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    import jinja2

    from linproof.burnin.report.charts import charts_of

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("linproof.burnin", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"seconds": format_seconds, "command": shlex.join, "cells": table_row, "some": name_subjects}
    kinds: dict[tuple[str, str], list[Finding]] = {}
    for finding in (blame.finding for blame in report.blames):
        kinds.setdefault((finding.severity, finding.id), []).append(finding)
    blamed = {(host, blame.gpu) for blame in report.blames for host in blame.hosts}
    noted = [board for board in report.boards if len(board) > 1 and any(stay.name in blamed for stay in board)]
    page = templates.get_template("report.html").render(
        report=report,
        heading=TABLE_HEADING,
        kinds=kinds,
        noted_boards=noted,
        tables=tables,
        charts_of=charts_of,
        version=__version__,
    )
    # A name that is not UTF-8 reaches Python with surrogates in it.
    return escaped(page)


_PAGE_OPENING = re.compile(
    rb'<!DOCTYPE html>\n<html lang="en">\n<head>\n(?:<meta [^\n]*>\n)+'
    rb"<title>Burn-in: (?:passed|failed|incomplete)</title>\n"
)


def _is_page(file: BinaryIO) -> bool:
    return bool(_PAGE_OPENING.match(first_bytes(file))) and last_bytes(file).rstrip().endswith(b"</html>")


PAGE = Kind("the page of `linproof burn` or `report`", _is_page)
