"""Finding linproof's own JSON in a file, even between other text, and telling which command wrote it."""

import json
import re
from typing import Any, NamedTuple

import msgspec

from linproof.core.errors import UsageError, bad_usage
from linproof.core.files import parse_stored
from linproof.core.logs import Block
from linproof.core.overwriting import MOST_DATA_BYTES

_OPENING = re.compile(r'^\{\s*"format":\s*[0-9]', re.MULTILINE)
# A tool such as jq may have sorted the keys.
_SORTED_OPENING = re.compile(r'\s*\{\s*"(?=.*?"format":\s*[0-9])', re.DOTALL)
_FIRST_KEY = re.compile(r'\s*\{[ \t]*"')
_LAST_LINE, _LINE_END = re.compile(r"^\}", re.MULTILINE), re.compile(r"$", re.MULTILINE)
# Each command, and the keys that together only its JSON has. The first that matches counts.
_KEYS = {
    "compare": {"before", "after"},
    "run": {"results", "complete"},
    "results": {"results"},
    "bench": {"measurements", "seed"},
    "burn": {"campaigns", "units"},
    "check": {"level"},
    "tune": {"candidates"},
    "plan": {"tests"},
    "inventory": {"mpi"},
    "doctor": {"collect"},
    "config": {"changes", "made"},
    "usage": {"processes"},
    "submit": {"qualifies"},
}
_MANY_NODES = {"format", "version", "findings", "nodes"}


class Found(NamedTuple):
    """The text of one JSON document, and where it is."""

    file: str
    line: int
    text: str

    def parsed(self) -> "Parsed":
        """Raise UsageError if it is damaged, or is from a newer release."""
        try:
            fields = parse_stored(self.text, dict)
        except json.JSONDecodeError as error:
            is_cut = error.pos >= len(self.text.rstrip()) or error.msg.startswith("Unterminated")
            what = "is cut short" if is_cut or not self.text.rstrip().endswith("}") else "is damaged"
            fix = "Copy it again, or repeat the command that wrote it."
            raise bad_usage(self.file, f"Its JSON {what}, at line {self.line + error.lineno - 1}.", fix) from None
        except ValueError as error:
            raise _unreadable(self.file, error) from None
        command = next((name for name, keys in _KEYS.items() if keys <= fields.keys()), None)
        return Parsed(self.file, "inventory" if fields.keys() == _MANY_NODES else command, fields)


class Parsed(NamedTuple):
    file: str
    # The command that wrote it, if it is known. `xhpl` and `xhpl_mxp` count as `run`, and `report` as `burn`.
    command: str | None
    fields: dict[str, Any]

    def convert(self, kind: Any) -> Any:
        """Return its fields as a record, or raise UsageError. Keys that the record lacks are passed over."""
        try:
            return msgspec.convert(self.fields, kind, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise _unreadable(self.file, error) from None


def _unreadable(file: str, error: Exception) -> UsageError:
    fix = "Give the file as --json wrote it, to a release that is as new as the one that wrote it."
    return bad_usage(file, f"Its JSON cannot be read: {error}.", fix)


class DocumentReader:
    """Collects the documents in the blocks of a file. One ends with its first line, or with a line of `}`."""

    def __init__(self, name: str) -> None:
        self._name, self._found = name, list[Found]()
        # The first line, the parts so far and the length of a document that has not ended.
        self._line, self._parts, self._length = 0, list[str](), 0
        self._held = ""

    def feed(self, block: Block) -> None:
        text, line, at = self._held + block.text, block.line - bool(self._held), 0
        # The first key of a document may be in the next block.
        self._held = "{\n" if text.endswith("\n{\n") else ""
        text = text.removesuffix(self._held)
        while at < len(text):
            closing = _LAST_LINE
            if not self._parts:
                opening = (line == 1 and not at and _SORTED_OPENING.match(text)) or _OPENING.search(text, at)
                if not opening:
                    return
                line += text.count("\n", at, at := text.index("{", opening.start()))
                self._line, self._length = line, 0
                closing = _LINE_END if _FIRST_KEY.match(text, at) else _LAST_LINE
            end = closing.search(text, at)
            self._add(part := text[at : end.end() if end else None])
            line, at = line + part.count("\n"), at + len(part)
            if end:
                self._close()

    def documents(self) -> list[Found]:
        self._close()
        return self._found

    def _add(self, part: str) -> None:
        self._parts.append(part)
        self._length += len(part)
        if self._length > MOST_DATA_BYTES:
            raise bad_usage(self._name, "Its JSON is over 1 GiB, the limit.", "Check the file's name.")

    def _close(self) -> None:
        if self._parts:
            self._found.append(Found(self._name, self._line, "".join(self._parts)))
        self._parts = []
