"""The options of a launcher, a container runtime or a scheduler, and the program that follows them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from linproof.doctor.shell import Word

_TWO_VALUES = {"mca", "gmca", "omca", "prtemca", "pmixmca", "genv"}
_TAKES_PATH = re.compile(
    r"(?:host|machine|rank|app|config)file|f|wd|wdir|prefix|path|chdir|D|output|o|error|e|v|volume|w|workdir|B|bind"
    r"|pwd|H|hosts?|device|m|mount|entrypoint|env-file|container-(?:image|mounts|workdir)|n|np|N|c|x|ppn|ntasks\S*"
)
_NO_VALUE = re.compile(
    r"allow-run-as-root|(?:no)?oversubscribe|report-bindings|display-\S+|tag-output|use-hwthread-cpus|label|l|K"
    r"|exclusive|overlap|overcommit|exact|pty|unbuffered|verbose|prepend-rank|genvall|rm|i|t|it|ti|d|init|privileged"
    r"|nv|nvccli|rocm|cleanenv|contain(?:all)?|writable\S*|rw|root|no-\S+|kill-on-bad-exit|gpu-aware"
)
_LOOKS_LIKE_PROGRAM = re.compile(r"[./~$].*|\S+\.(?:sh|py|sif|x|exe)|(?:ba)?sh|python[\d.]*|singularity|apptainer|xhpl")
_WITH_ATTACHED_VALUE = re.compile(r"-([A-Za-z])([0-9].*)")


class CommandLine(NamedTuple):
    tool: str
    # The names have no dashes. A flag has the value "".
    options: tuple[tuple[str, str], ...]
    # The program and its arguments.
    rest: tuple[Word, ...]

    def values(self, *names: str) -> list[str]:
        return [value for name, value in self.options if name in names]

    def value(self, *names: str) -> str | None:
        return next(reversed(self.values(*names)), None)

    def has(self, *names: str) -> bool:
        return bool(self.values(*names))

    def number(self, *names: str) -> int | None:
        return whole_number(self.value(*names))


def whole_number(text: str | None) -> int | None:
    """Return the text as a count, or None if it is 0 or no whole number."""
    return int(text) or None if text and re.fullmatch(r"[0-9]{1,8}", text) else None


def read_options(tool: str, words: Sequence[Word]) -> CommandLine:
    """Parse the options. An unknown one is assumed to have a value, unless the next word looks like a program."""
    options, at = [], 0
    while at < len(words) and words[at].text.startswith("-") and words[at].text != "--":
        text, following = words[at].text, [word.text for word in words[at + 1 : at + 3]]
        name, equals, value = text.lstrip("-").partition("=")
        name, at = name.replace("_", "-"), at + 1
        if attached := _WITH_ATTACHED_VALUE.fullmatch(text):
            name, value = attached.groups()
        elif equals or not following:
            pass
        elif name in _TWO_VALUES and "=" not in following[0]:
            value, at = "=".join(following), at + 2
        elif _takes_value(tool, name, following[0]):
            value, at = following[0], at + 1
        options.append((name, value))
    return CommandLine(tool, tuple(options), tuple(word for word in words[at:] if word.text != "--"))


def _takes_value(tool: str, name: str, following: str) -> bool:
    if following.startswith("-") or (_NO_VALUE.fullmatch(name) and (tool, name) not in {("PBS", "l"), ("$", "l")}):
        return False
    if (tool, name) in {("srun", "v"), ("srun", "u"), ("mpirun", "v"), ("apptainer", "e"), ("apptainer", "c")}:
        return False
    return bool(_TAKES_PATH.fullmatch(name)) or not _LOOKS_LIKE_PROGRAM.fullmatch(following)
