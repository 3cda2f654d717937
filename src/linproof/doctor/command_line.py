"""The options of a launcher, a container runtime or a scheduler, and the program that follows them."""

import re
import tomllib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from linproof.doctor.shell import Word

_LOOKS_LIKE_PROGRAM = re.compile(
    r"[./~$].*|\S+\.(?:sh|py|sif|x|exe)|(?:ba)?sh|python[\d.]*|singularity|apptainer|xhpl(?:_mxp)?"
)
_WITH_ATTACHED_VALUE = re.compile(r"-([A-Za-z])([0-9].*)")
# A variable or a command's output, or a template's placeholder, that makes up a whole word.
_UNEXPANDED = re.compile(r"\$\w+|\$[@*]|\$\{.*\}|\$\(.*\)|`.*`|\{\{.*|\.\.\.|\[.*", re.S)
_NAMES_A_PROGRAM = re.compile(
    r"(?i)\$\{?\w*(?:exe|exec|executable|bin|binary|prog|program|app|python|wrapper|script|image|img|sif|cont)\}?"
)


class CommandLine(NamedTuple):
    tool: str
    # The names have no dashes. A flag has the value "".
    options: tuple[tuple[str, str], ...]
    # The program and its arguments.
    rest: tuple[Word, ...]
    # The options that the tool's table lacks, and the unexpanded words that may hold options.
    unknown: tuple[str, ...] = ()

    def values(self, *names: str) -> list[str]:
        return [value for name, value in self.options if name in names]

    def value(self, *names: str) -> str | None:
        return next(reversed(self.values(*names)), None)

    def has(self, *names: str) -> bool:
        return bool(self.values(*names))

    def number(self, *names: str) -> int | None:
        return whole_number(self.value(*names))

    def without(self, *names: str) -> "CommandLine":
        return self._replace(options=tuple(option for option in self.options if option[0] not in names))

    def then(self, later: "CommandLine") -> "CommandLine":
        """Return these options followed by later ones, which take precedence."""
        return self._replace(options=self.options + later.options, unknown=self.unknown + later.unknown)


class _Syntax(NamedTuple):
    # The number of words that each option takes.
    takes: dict[str, int]
    is_grouped: bool
    is_abbreviated: bool


def whole_number(text: str | None) -> int | None:
    """Return the text as a count, or None if it is 0 or no whole number."""
    return int(text) or None if text and re.fullmatch(r"[0-9]{1,8}", text) else None


@cache
def _syntax(tool: str) -> _Syntax:
    """Return the syntax of a command such as `mpirun`, or of one table such as "Hydra"."""
    tables = tomllib.loads(files("linproof.doctor").joinpath("tool_options.toml").read_text("utf-8"))
    command = re.split("[._]", tool)[0]
    own = [table for name, table in tables.items() if tool == name or command in table["tools"].split()]
    takes: dict[str, int] = {}
    for table in own:
        for count, kind in enumerate(("flags", "values", "pairs")):
            takes |= dict.fromkeys(table.get(kind, "").split(), count)
    return _Syntax(takes, any("grouped" in table for table in own), any("abbreviated" in table for table in own))


def mpi_of(args: CommandLine) -> str | None:
    """Return "Open MPI" or "Hydra" if only that MPI's launcher has all of these options."""
    names = {name for name, _ in args.options}
    fitting = [mpi for mpi in ("Open MPI", "Hydra") if names <= _syntax(mpi).takes.keys()]
    return fitting[0] if len(fitting) == 1 else None


def read_options(tool: str, words: Sequence[Word]) -> CommandLine:
    """Parse the options. An unknown one is assumed to have a value, unless the next word looks like a program."""
    syntax, at = _syntax(tool), 0
    options: list[tuple[str, str]] = []
    unknown: list[str] = []
    while at < len(words) and words[at].text != "--":
        text, following = words[at].text, [word.text for word in words[at + 1 : at + 3]]
        if not text.startswith("-"):
            if not _may_hold_options(text, following):
                break
            unknown.append(text)
            # Unless an option follows, it may as well be the program.
            if not following[0].startswith("-"):
                break
            at += 1
            continue
        *flags, (name, value) = _split_option(syntax, text)
        taken = [] if value is not None else _values_taken(syntax.takes.get(name), following)
        options += [*((flag, "") for flag, _ in flags), (name, value or "=".join(taken))]
        unknown += [] if name in syntax.takes else [text]
        at += 1 + len(taken)
    return CommandLine(tool, tuple(options), tuple(word for word in words[at:] if word.text != "--"), tuple(unknown))


def _may_hold_options(text: str, following: list[str]) -> bool:
    return bool(following and _UNEXPANDED.fullmatch(text) and not _NAMES_A_PROGRAM.fullmatch(text))


def _split_option(syntax: _Syntax, text: str) -> list[tuple[str, str | None]]:
    """Return the options in one word. Only the last may have a value, which is None if the word does not hold it."""
    name, equals, value = text.lstrip("-").partition("=")
    name = name.replace("_", "-")
    if syntax.is_grouped and not text.startswith("--") and name not in syntax.takes:
        letters: list[tuple[str, str | None]] = []
        for at, letter in enumerate(text[1:9], 2):
            if letter not in syntax.takes:
                break
            if syntax.takes[letter] or text[at:].isdigit() or at == len(text):
                return [*letters, (letter, text[at:] or None)]
            letters.append((letter, None))
    if attached := _WITH_ATTACHED_VALUE.fullmatch(text):
        return [(attached[1], attached[2])]
    if syntax.is_abbreviated and name not in syntax.takes:
        longer = [each for each in syntax.takes if each.startswith(name)]
        name = longer[0] if len(longer) == 1 else name
    return [(name, value if equals else None)]


def _values_taken(count: int | None, following: list[str]) -> list[str]:
    """Return the next words that are an option's value. `count` is None for an unknown option."""
    if not following or re.match("--?[A-Za-z]", following[0]):
        return []
    if count is None:
        return [] if _LOOKS_LIKE_PROGRAM.fullmatch(following[0]) else following[:1]
    # `-genv NAME VALUE` may also be written as `-genv NAME=VALUE`.
    return following[: min(count, 1) if "=" in following[0] else count]
