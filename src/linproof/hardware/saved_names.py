"""Finding machine files in folders, and what their names say of their nodes."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from linproof.core.errors import bad_usage

MOST_FILES = 65_536
_ENDINGS = re.compile(r"(?:\.(?:txt|text|xml|json|log|out|stdout|gz))+$", re.IGNORECASE)
# The words of a name that say what the file holds, or when it was saved, and not which node it is from.
_NOT_A_NODE = re.compile(
    r"""(?:^|[-_. ]+)
    (?: (?:nvidia[-_]?)?smi(?:[-_]+[qxl])* | topo(?:logy)?(?:[-_]+m)? | nvlink(?:[-_]+s)? | lspci(?:[-_]+v+)?
      | (?:nvidia[-_]?)?bug[-_]?report | query | lstopo | hwloc | dmesg | kern | kernel | journal | syslog | linproof
      | inventory | check | before | after | file | output | attachment | txt | xml | json | log | out
    )[0-9]?(?=$|[-_. ])""",
    re.IGNORECASE | re.VERBOSE,
)


def _files_under(path: str, seen: set[str]) -> Iterator[str]:
    """Yield a folder's files. One that is empty or unreadable is yielded itself, so that it is reported."""
    try:
        names = sorted(name for name in os.listdir(path) if not name.startswith("."))
    except OSError:
        names = []
    if not names:
        yield path
    elif (real := os.path.realpath(path)) not in seen:
        seen.add(real)
        for inner in (os.path.join(path, name) for name in names):
            # Opening a FIFO would never return.
            if os.path.isdir(inner) or os.path.isfile(inner) or not os.path.exists(inner):
                yield from _files_under(inner, seen)


def machine_files(paths: Sequence[str]) -> list[str]:
    """Return the files that these names, folders and patterns stand for. A file that is named twice counts once."""
    matches = (each for path in paths for each in (not os.path.lexists(path) and sorted(glob.glob(path))) or [path])
    seen: set[str] = set()
    files = list(islice((file for path in matches for file in _files_under(path, seen)), MOST_FILES + 1))
    if len(files) > MOST_FILES:
        raise bad_usage("--machine", f"It names over {MOST_FILES:,} files, the limit.", "Check the folder's name.")
    distinct: dict[str, str] = {}
    for file in files or paths:
        distinct.setdefault(os.path.realpath(file), file)
    return list(distinct.values())


def stem_of(path: str) -> str:
    return _ENDINGS.sub("", os.path.basename(path))


def _node_words(name: str) -> str:
    return _NOT_A_NODE.sub("", name).strip("-_. ")


class Label(NamedTuple):
    """A file's path without the words that name commands and formats. `rack1/node01-smi.xml` is rack1 and node01."""

    folders: tuple[str, ...]
    name: str

    @classmethod
    def of(cls, path: str) -> "Label":
        *folders, name = os.path.abspath(path).split("/")
        # A pipe's name says nothing.
        if path.startswith(("/dev/stdin", "/dev/fd/", "/proc/self/fd/")):
            return cls((), "")
        return cls(tuple(filter(None, map(_node_words, folders))), _node_words(stem_of(name)))

    @property
    def last(self) -> str:
        """Return the part that most likely names the node."""
        return self.name or "".join(self.folders[-1:])

    def is_numbered_apart_from(self, other: "Label") -> bool:
        """Return whether the two differ only in a number, as node01 and node02 do."""
        pairs = (self.last, other.last), ("/".join(self.folders), "/".join(other.folders))
        return any(one != two and re.sub("[0-9]+", "0", one) == re.sub("[0-9]+", "0", two) for one, two in pairs)
