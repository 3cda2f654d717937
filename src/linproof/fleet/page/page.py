"""A report as one HTML page that needs no other file, no network and no script."""

import logging
import shlex

import jinja2

from linproof.fleet.reporting import tables
from linproof.fleet.reporting.report import Report
from linproof.records.finding import Finding
from linproof.records.notation import format_seconds, name_subjects
from linproof.records.requirement import TABLE_HEADING, table_row


def report_page(report: Report, version: str) -> str:
    # Where the home is read-only it warns of its cache, which only makes it start sooner.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    from linproof.fleet.page.charts import charts_of

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("linproof.fleet", "page"),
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
        version=version,
    )
    # A name that is not UTF-8 reaches Python with surrogates in it.
    return page.encode(errors="backslashreplace").decode()
