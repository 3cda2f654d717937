"""A report as one HTML page that needs no other file, no network and no script."""

import logging
import re
import shlex
from typing import BinaryIO

from linproof.burnin.log import grouped
from linproof.burnin.report import tables
from linproof.burnin.report.report import Report
from linproof.core.overwriting import Kind, first_bytes, last_bytes
from linproof.core.text import escaped, name_subjects
from linproof.core.units import format_seconds
from linproof.core.version import __version__
from linproof.policy.requirement import TABLE_HEADING, table_row


def report_page(report: Report) -> str:
    # With a read-only home, matplotlib warns that it has no cache. That only slows its start.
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
    named = {(host, each.gpu) for each in report.findings for host in each.hosts}
    noted = [board for board in report.boards if len(board) > 1 and any(each.name in named for each in board)]
    page = templates.get_template("report.html").render(
        report=report,
        heading=TABLE_HEADING,
        kinds=grouped((each.finding for each in report.findings), lambda each: (each.severity, each.id)),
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
