"""A report as one HTML page that needs no other file, no network and no script."""

import logging
import re
import shlex
from functools import partial
from typing import TYPE_CHECKING, BinaryIO

from linproof.burnin.log import grouped
from linproof.burnin.report import drawing, heat_maps, policies, tables
from linproof.burnin.report.node_tables import NodeTables, setting_rows
from linproof.burnin.report.nodes import STATE_SHADES, Nodes
from linproof.burnin.report.report import Report
from linproof.burnin.report.sign_off import Contract, attempts_of, format_time
from linproof.core.garbage import without_full_collections
from linproof.core.overwriting import Kind, first_bytes, last_bytes
from linproof.core.text import count_of, escaped, name_subjects
from linproof.core.units import format_seconds
from linproof.core.version import __version__
from linproof.launch.hosts import fold_hosts
from linproof.policy.requirement import TABLE_HEADING, table_row

if TYPE_CHECKING:
    import jinja2

# Up to this many nodes all have their tables open, and so are printed. Of more, only so many odd ones are.
_MOST_OPEN_NODES, _NODES_IN_A_FOLD = 64, 50
_LONGEST_HOST_LIST = 2000


def _templates() -> "jinja2.Environment":
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("linproof.burnin.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "seconds": format_seconds,
        "time": format_time,
        "command": shlex.join,
        "cells": table_row,
        "some": name_subjects,
        "hosts": partial(fold_hosts, most_characters=_LONGEST_HOST_LIST),
        "counted": count_of,
    }
    templates.globals |= {"tables": tables, "drawing": drawing, "state_shades": STATE_SHADES, "version": __version__}
    return templates


def _footer(report: Report) -> str:
    """Return the words at the foot of each printed page. They stand in CSS, so an id keeps only letters and digits."""
    names = (re.sub(r"[^0-9A-Za-z]", "", burn.log.campaign.id)[:8] for burn in report.burns[-4:])
    return f"Burn-in {report.verdict}. Campaign {'..., ' * bool(report.burns[4:])}{', '.join(names)}"


@without_full_collections()
def report_page(report: Report, contract: Contract | None = None) -> str:
    # With a read-only home, matplotlib warns that it has no cache. That only slows its start.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    from linproof.burnin.report.charts import charts_of

    named = {(host, each.gpu) for each in report.findings for host in each.hosts}
    nodes = Nodes(report)
    is_small = len(nodes.all) <= _MOST_OPEN_NODES
    shown = [node for node in nodes.odd_first if is_small or node.is_odd][:_MOST_OPEN_NODES]
    hosts = {node.host for node in shown}
    rest = [node for node in nodes.all if node.host not in hosts]
    link_maps, slow_links = heat_maps.node_link_maps(nodes)
    template = _templates().get_template("report.html")
    page = template.render(
        report=report,
        contract=contract or Contract(),
        footer=_footer(report),
        heading=TABLE_HEADING,
        attempts={burn: attempts_of(burn.log) for burn in report.burns},
        kinds=grouped((each.finding for each in report.findings), lambda each: (each.severity, each.id)),
        noted_boards=[board for board in report.boards if board[1:] and any(each.name in named for each in board)],
        policies=policies.judging_policies(report),
        overridden=policies.overridden_policies(report),
        floors=grouped(policies.floor_sources(report), lambda each: (each.requirement, each.required)),
        nodes=nodes,
        settings=setting_rows(nodes),
        workload_maps=heat_maps.workload_maps(nodes),
        link_maps=link_maps,
        slow_links=slow_links,
        gpu_link_maps=heat_maps.gpu_link_maps(nodes),
        table_of=NodeTables(nodes).of,
        open_nodes=shown,
        other_nodes=grouped(rest, lambda node: node.state),
        folds=[rest[first : first + _NODES_IN_A_FOLD] for first in range(0, len(rest), _NODES_IN_A_FOLD)],
        charts_of=charts_of,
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
