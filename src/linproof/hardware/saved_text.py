"""Finding the output of nvidia-smi and lspci in a text, which may hold several commands and other lines."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from linproof.core.logs import unpasted
from linproof.hardware.combining import Combined, combine, with_numbers
from linproof.hardware.lspci import read_lspci
from linproof.hardware.nvidia import bug_report
from linproof.hardware.nvidia.smi_list import read_lists
from linproof.hardware.nvidia.smi_messages import read_messages
from linproof.hardware.nvidia.smi_query import read_queries
from linproof.hardware.nvidia.smi_table import read_tables
from linproof.hardware.nvidia.smi_topology import read_matrices
from linproof.hardware.one_node import difference
from linproof.hardware.saved_limits import MOST, check_machine
from linproof.hardware.saved_output import Output
from linproof.hardware.tags import other_lines, outputs_by_part, tagged_parts

_READERS = (
    read_queries,
    read_tables,
    read_lists,
    read_messages,
    read_matrices,
    read_lspci,
    bug_report.read_driver_files,
)
# A terminal's colours and underlining. Pasting often drops the escape character, or shows it in another way.
_STYLE = re.compile(r"(?:\x1b|\^\[|\\(?:x1b|033|u001b|e)|[\ufffd\u241b])?\[[0-9;]{1,12}m|\x1b\[[mK]")
# The time that a container's or a CI job's log puts before each line.
_TIME = re.compile(r"^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:.]{8,18}(?:Z|[+-][0-9:]{4,5})(?: |$)")
_ENTITIES = {"&lt;": "<", "&gt;": ">", "&#39;": "'", "&amp;": "&"}


class LoggedNode(NamedTuple):
    whole: Combined
    # The outputs that were combined.
    outputs: list[Output]


def _plain(line: str) -> str:
    """Return a line without styles, time, quoting and indentation, and with one space between its words."""
    if "[" in line:
        line = _STYLE.sub("", line)
    if "&" in line:
        line = re.sub("|".join(_ENTITIES), lambda entity: _ENTITIES[entity[0]], line)
    return _TIME.sub("", " ".join(line.split()).lstrip("> ").strip("` "))


def _plain_lines(lines: Sequence[str]) -> list[str]:
    # Most lines are the same for all GPUs.
    plain = {line: _plain(unpasted(line)) for line in set(lines)}
    return [plain[line] for line in lines]


def outputs_in(lines: Sequence[str]) -> Iterator[Output]:
    """Yield each command's output. Raise ValueError for one that is damaged, or is past a limit."""
    plain = _plain_lines(lines)
    return chain.from_iterable(read(plain) for read in _READERS)


def _sound_outputs(lines: Sequence[str]) -> list[Output]:
    """Return the outputs that are not damaged, in the order of their lines."""
    plain, found = _plain_lines(lines), list[Output]()
    for read in _READERS:
        with contextlib.suppress(ValueError):
            found.extend(islice(read(plain), MOST["outputs of commands"]))
    return sorted(found, key=lambda each: each.gpu_lines[:1])


def _node(outputs: list[Output]) -> LoggedNode | None:
    # If the GPUs of excerpts cannot be matched, the complete lists still describe the node.
    for kept in filter(None, (outputs, [each for each in outputs if each.is_complete], outputs[:1])):
        with contextlib.suppress(ValueError):
            check_machine((combined := combine(kept)).machine)
            return LoggedNode(combined, kept)
    return None


def _nodes(outputs: list[Output]) -> Iterator[LoggedNode]:
    """Group the outputs into nodes. Each joins the first group that it does not contradict."""
    groups: list[list[Output]] = []
    for output in with_numbers(outputs):
        fitting = (group for group in groups if not any(difference(each, output) for each in group))
        if (group := next(fitting, None)) is None:
            groups.append(group := [])
        group.append(output)
    return filter(None, map(_node, groups))


def nodes_in_log(lines: Sequence[str]) -> list[LoggedNode]:
    """Return the nodes that the output of nvidia-smi or lspci in a log describes, at least one for each host or rank.

    It never raises. Output that is damaged is skipped.
    """
    tagged = outputs_by_part(tagged_parts(lines), lambda part: _sound_outputs(part.lines))
    untagged = _sound_outputs(other_lines(lines, [part for part, _ in tagged]))
    by_tag = [untagged, *(outputs for _, outputs in tagged)]
    return [node for outputs in by_tag for node in _nodes(outputs)]
