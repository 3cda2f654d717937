"""Sorting saved files by the node that they come from, and naming those nodes."""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product
from pathlib import Path

from linproof.core.finding import Finding
from linproof.hardware.combining import with_numbers
from linproof.hardware.kernel.log import short_name
from linproof.hardware.one_node import difference
from linproof.hardware.saved_limits import MOST
from linproof.hardware.saved_names import Label, stem_of
from linproof.hardware.saved_output import Output


@dataclass(frozen=True)
class SavedFile:
    """What one file says of one node."""

    path: str
    outputs: Sequence[Output] = ()
    # Why it cannot be read.
    errors: tuple[Finding, ...] = ()
    # The node's name, if the file is linproof's JSON of many nodes.
    listed_as: str | None = None

    @cached_property
    def host(self) -> str | None:
        """Return the host name in the file. Nodes from one image may all be called localhost, so that is none."""
        hosts = (each.machine.host for each in self.outputs)
        return self.listed_as or next((host for host in hosts if host and short_name(host) != "localhost"), None)

    @cached_property
    def label(self) -> Label:
        return Label((self.path,), self.listed_as) if self.listed_as else Label.of(self.path)

    @cached_property
    def uuids(self) -> list[str]:
        return [gpu.uuid for each in self.outputs for gpu in each.machine.gpus if gpu.uuid]


Group = list[SavedFile]


def _can_be_one_node(one: SavedFile, other: SavedFile) -> bool:
    if one.host and other.host and short_name(one.host) != short_name(other.host):
        return False
    repeat_a_command = any(own.source == others.source for own, others in product(one.outputs, other.outputs))
    if one.label == other.label and not repeat_a_command:
        # Their names say that they belong together. If their contents disagree, that is an error and not two nodes.
        return True
    # Like nodes give the same output, so only the files' names may tell them apart.
    if one.label != other.label and (repeat_a_command or one.label.is_numbered_apart_from(other.label)):
        return False
    outputs = with_numbers([*one.outputs, *other.outputs])
    return not any(difference(*pair) for pair in product(outputs[: len(one.outputs)], outputs[len(one.outputs) :]))


def _joined(groups: list[Group], key: Callable[[Group], Hashable]) -> list[Group]:
    """Join the groups that have the same key, if all of them can be one node."""
    alike: dict[Hashable, list[Group]] = {}
    for number, group in enumerate(groups):
        alike.setdefault(key(group) or number, []).append(group)
    joined = []
    for same in alike.values():
        files = [file for group in same for file in group]
        pairs = (pair for two in combinations(same, 2) for pair in product(*two))
        is_one = len(files) <= MOST["outputs of commands"] and all(_can_be_one_node(*pair) for pair in pairs)
        joined += [files] if is_one else same
    return joined


def host_in(group: Group) -> str | None:
    return next((file.host for file in group if file.host), None)


# What files of one node have in common. The first key tries all files together.
_KEYS: tuple[Callable[[Group], Hashable], ...] = (
    lambda group: "all",
    lambda group: group[0].label,
    lambda group: short_name(host_in(group) or group[0].label.last),
    lambda group: next((file.uuids[0] for file in group if file.uuids), None),
    lambda group: group[0].label.folders,
)


def group_by_node(files: Sequence[SavedFile]) -> list[Group]:
    groups = [[file] for file in files]
    for key in _KEYS:
        groups = _joined(groups, key)
    return groups


def _folders_above(group: Group) -> set[Path]:
    return {folder for file in group for folder in Path(os.path.abspath(file.path)).parents}


def names_of(groups: Sequence[Group]) -> list[str]:
    """Return a different name for each node. Where two would have the same, each gets its first file's path too."""
    nodes_in = Counter(folder for group in groups for folder in _folders_above(group))
    nodes_called = Counter(name for group in groups for name in {file.label.name for file in group})

    def by_files(group: Group) -> str:
        first, name = group[0], group[0].label.name
        is_common = bool(name) and all(file.label.name == name for file in group)
        is_alone = nodes_in[Path(os.path.abspath(first.path)).parent] == 1
        # Neither the folder of the only file nor the working folder names a node.
        has_folder = is_alone and (groups[1:] or (group[1:] and os.path.dirname(first.path)))
        if has_folder and first.label.folders and not (is_common and nodes_called[name] == 1):
            return first.label.folders[-1]
        return name if is_common else stem_of(first.path)

    names = [host_in(group) or by_files(group) for group in groups]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} [{own[0].path}]" for name, own in zip(names, groups, strict=True)]
