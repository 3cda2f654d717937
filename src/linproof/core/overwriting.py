"""The rule of all output options: a file is replaced only if it is empty, or holds what that option writes."""

import contextlib
import os
import re
import stat
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from linproof.core.errors import LinproofError, bad_usage
from linproof.core.files import FORMAT, Document, write_atomically
from linproof.core.finding import Finding
from linproof.core.text import escaped

STDOUT = "-"
_DESCRIPTOR = re.compile(r"/dev/std(?:out|err)|/(?:dev|proc/self)/fd/[1-9][0-9]*")
_MOST_LINKS = 40
# What a burn keeps in its folder. The module that stores it is too slow to load for a health check.
_CAMPAIGN_FILE = "campaign.json"
_CAMPAIGN_NAMES = re.compile(r"campaign\.json|lock|sitting-[0-9]+")
_END_BYTES = 4096
MOST_DATA_BYTES, MOST_TEXT_BYTES = 1 << 30, 16 << 20
_JSON_OPENING = re.compile(rb'\{\s*"format":\s*([0-9]{1,9}),\s*"version":\s*"')


class Kind(NamedTuple):
    """What an output option writes, and how to recognize a file that holds it."""

    # For messages, such as "a page of `linproof burn` or `report`".
    name: str
    is_in: Callable[[BinaryIO], bool]


def first_bytes(file: BinaryIO) -> bytes:
    return os.pread(file.fileno(), _END_BYTES, 0)


def last_bytes(file: BinaryIO) -> bytes:
    return os.pread(file.fileno(), _END_BYTES, max(os.fstat(file.fileno()).st_size - _END_BYTES, 0))


def content_up_to(file: BinaryIO, most_bytes: int) -> bytes:
    """Return the file's content, or nothing if it is larger than `most_bytes`."""
    return file.read() if os.fstat(file.fileno()).st_size <= most_bytes else b""


def _is_json(document: type[Document], file: BinaryIO) -> bool:
    """Check both ends first, which rules out most files. Then check the keys, since a user may have added some."""
    opening = _JSON_OPENING.match(first_bytes(file))
    if not (opening and int(opening[1]) <= FORMAT and last_bytes(file).rstrip().endswith(b"}")):
        return False
    # msgspec refuses the escapes of a name that is not UTF-8, and the values do not matter here.
    content = content_up_to(file, MOST_DATA_BYTES).replace(rb"\ud", rb"\u0")
    try:
        keys = set(msgspec.json.decode(content, type=dict[str, msgspec.Raw]))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return False
    return set(document.__struct_fields__).difference(document.OPTIONAL_KEYS) <= keys <= set(document.__struct_fields__)


def json_kind(document: type[Document]) -> Kind:
    """Return the kind of a command's JSON. It is known by its keys, which differ from command to command."""
    return Kind(f"the JSON of {document.COMMANDS}", partial(_is_json, document))


def is_stream(name: str) -> bool:
    """Return whether this names a pipe, a terminal or the like, or a descriptor that the shell has opened."""
    with contextlib.suppress(OSError):
        if stat.S_IFMT(os.stat(name).st_mode) in (stat.S_IFIFO, stat.S_IFCHR):
            return True
    with contextlib.suppress(OSError):
        for _ in range(_MOST_LINKS):
            if _DESCRIPTOR.fullmatch(name):
                return True
            name = os.path.join(os.path.dirname(name), os.readlink(name))
    return False


def is_same_file(one: str, other: str) -> bool:
    """Return whether two names lead to one file, through any link, even if it does not exist yet."""
    with contextlib.suppress(OSError):
        first, second = Path(os.path.realpath(one)), Path(os.path.realpath(other))
        if first == second or (first.name == second.name and first.parent.samefile(second.parent)):
            return True
        return first.samefile(second)
    return False


def refuse_input(name: str, inputs: Iterable[str | None]) -> None:
    if any(path and is_same_file(name, "/dev/stdin" if path == "-" else path) for path in inputs):
        raise bad_usage(name, "It is an input of this command, and would be overwritten.", "Name another output file.")


def refuse_file_in_use(flag: str, name: str, to_come: str | None = None) -> None:
    """Refuse the file of stdout or stderr, and any name in which a burn stores its results, even if it is empty.

    `to_come` is the folder of a burn that is about to begin.
    """
    for stream in ("stdout", "stderr"):
        if is_same_file(name, f"/dev/{stream}"):
            evidence = f"This command's {stream} goes to it too, and would be lost."
            raise bad_usage(name, evidence, f"Name another file after {flag}, or send {stream} elsewhere.")
    with contextlib.suppress(OSError):
        path, coming = Path(os.path.realpath(name)), to_come and Path(os.path.realpath(to_come))
        is_kept = (
            _CAMPAIGN_NAMES.fullmatch(each.name)
            and (each.parent == coming or os.path.lexists(each.parent / _CAMPAIGN_FILE))
            for each in (path, *path.parents)
        )
        if any(is_kept) or (coming and coming.is_relative_to(path)):
            raise bad_usage(name, "A burn stores its results under this name.", f"Name another file after {flag}.")


def _reason_to_keep(name: str, kind: Kind) -> str | None:
    """Return why the file must not be replaced, in words that follow "it", or None."""
    try:
        # The real path is what would be replaced, even if the name itself leads nowhere, as `absent/../job.sh` does.
        path = os.path.realpath(name)
        if not stat.S_ISREG(os.stat(path).st_mode):
            return "is not a plain file"
        with open(path, "rb", buffering=0) as file:
            if not os.pread(file.fileno(), 1, 0) or kind.is_in(file):
                return None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        return f"cannot be read to see what it holds ({error.strerror})"
    return f"is not {kind.name}"


def refuse_to_destroy(
    flag: str, name: str, kind: Kind, inputs: Iterable[str | None], to_come: str | None = None
) -> None:
    """Raise UsageError if writing this output would destroy a file. Call it before any work."""
    refuse_input(name, inputs)
    if reason := _reason_to_keep(name, kind):
        fix = f"Name a new file after {flag}. If this one is no longer needed, remove it first."
        raise bad_usage(name, f"{flag} would overwrite it, but it {reason}.", fix)
    refuse_file_in_use(flag, name, to_come)


def _refuse_if_changed(name: str, kind: Kind) -> None:
    if reason := _reason_to_keep(name, kind):
        evidence = f"It is left as it is: it has changed since this command began, and now it {reason}."
        raise LinproofError(Finding("write-failed", "fail", name, evidence, "Move it away, or name another file."))


def replace_own(name: str, kind: Kind, text: str | bytes, *, in_place: bool = False) -> None:
    """Check a file again, since hours may have passed, and replace it. `in_place` is for a read-only folder."""
    if in_place:
        _refuse_if_changed(name, kind)
        Path(name).write_bytes(text if isinstance(text, bytes) else escaped(text).encode())
    else:
        write_atomically(Path(name), text, before_replacing=partial(_refuse_if_changed, name, kind))


def remove_own(name: str, kind: Kind) -> None:
    """Remove a file of this kind. A symbolic link belongs to the user, so it stays and its target is emptied."""
    if _reason_to_keep(name, kind) is None:
        with contextlib.suppress(OSError):
            if os.path.islink(name):
                os.truncate(name, 0)
            else:
                os.unlink(name)
