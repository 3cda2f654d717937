"""Reading the saved files of any number of nodes."""

from collections.abc import Sequence
from typing import NamedTuple

from linproof.core.errors import UsageError
from linproof.core.finding import Finding
from linproof.core.parallel import map_in_processes
from linproof.hardware.machine import Machine
from linproof.hardware.saved import machine_of, read_file
from linproof.hardware.saved_groups import Group, SavedFile, group_by_node, host_in, names_of
from linproof.hardware.saved_names import Label


class SavedNode(NamedTuple):
    # None for one node that came through a pipe, and has no host name.
    name: str | None
    files: tuple[str, ...]
    # None if nothing of it can be read.
    machine: Machine | None
    # Why some or all of its files cannot be used.
    errors: tuple[Finding, ...] = ()
    # The host name in its files. Another node may have it too.
    host: str | None = None


class SavedNodes(NamedTuple):
    nodes: list[SavedNode]
    # Whether there are several, or the one comes from the JSON of many nodes.
    is_fleet: bool


def _read_or_note(path: str) -> list[SavedFile]:
    try:
        return read_file(path)
    except UsageError as error:
        return [SavedFile(path, errors=error.findings)]


def _node(name: str, group: Group) -> SavedNode:
    machine, errors = None, tuple(error for file in group for error in file.errors)
    try:
        machine = machine_of(group) if any(file.outputs for file in group) else None
    except UsageError as error:
        errors += error.findings
    return SavedNode(name, tuple(dict.fromkeys(file.path for file in group)), machine, errors, host_in(group))


def read_nodes(paths: Sequence[str]) -> SavedNodes:
    """Read files and sort them by node. A bad file raises UsageError only if no other node is left to judge."""
    files = [file for found in map_in_processes(_read_or_note, paths) for file in found]
    groups = group_by_node(files)
    nodes = list(map(_node, names_of(groups), groups))
    is_listed = any(file.listed_as for file in files)
    if not is_listed and nodes[0].errors and not any(node.machine for node in nodes[1:]):
        raise UsageError(*nodes[0].errors)
    if not nodes[1:] and not nodes[0].host and files[0].label == Label((), ""):
        nodes = [nodes[0]._replace(name=None)]
    return SavedNodes(nodes, is_listed or len(nodes) > 1)
