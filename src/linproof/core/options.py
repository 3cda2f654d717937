"""Options records, whose annotated fields define the command line, the Python functions and corrected commands."""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import cache
from typing import Annotated, Any, NamedTuple, Self, TypeAlias, TypeVar, get_args

import msgspec

from linproof.core.errors import UsageError, bad_usage
from linproof.core.units import format_seconds, parse_bytes

# Takes the option's flag and a value as it was typed or passed. Returns the field's value, or raises UsageError.
Parser: TypeAlias = Callable[[str, Any], Any]
Record = TypeVar("Record", bound="Options")
LARGEST_INT32 = 2**31 - 1
# A shell command that a message suggests, up to the end of its sentence.
_SHELL_COMMAND = (
    r"\b(?:linproof (?:run|plan|tune|bench|check|inventory|burn|report|config)|xhpl|srun|sbatch|docker)\b"
    r"[^`)]*?(?=[`)]|\.\s|\.?$)"
)
NUMBER = r"([0-9]{1,15}(?:\.[0-9]{1,9})?)"


def bad_value(flag: str, value: object, wanted: str, fix: str) -> UsageError:
    return bad_usage(flag, f"{str(value)[:60]!r} is not {wanted}.", fix)


def switch(flag: str, value: object) -> bool:
    if not isinstance(value, Hashable) or value not in (True, False):
        raise bad_value(flag, value, "True or False", "Pass True or False.")
    return bool(value)


def path(flag: str, value: Any) -> str:
    with contextlib.suppress(TypeError, UnicodeError):
        if b"\0" not in (name := os.fsencode(value)):
            return os.fsdecode(name)
    raise bad_value(flag, value, "the name of a file", "Pass a string or a Path.")


def paths(flag: str, value: object) -> tuple[str, ...]:
    """Parse one file name, or a list of names."""
    values = value if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
    return tuple(path(flag, each) for each in values)


def whole_number(least: int, most: int = LARGEST_INT32) -> Callable[[str, object], int]:
    def parse(flag: str, value: object) -> int:
        if re.fullmatch(r"[0-9]{1,12}", text := str(value).strip()) and least <= int(text) <= most:
            return int(text)
        raise bad_value(flag, value, f"a whole number from {least} to {most}", "Write plain digits.")

    return parse


def seconds(most: float = float("inf"), *, allow_zero: bool = False) -> Parser:
    def parse(flag: str, value: object) -> float:
        text = f"{value:.9f}" if isinstance(value, float) else str(value).strip()
        match = re.fullmatch(NUMBER + r" ?([smh]?)", text)
        if not match or not (float(match[1]) or allow_zero):
            raise bad_value(flag, value, "a length of time", "Write 90s, 10m or 2h.")
        if (count := float(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1)) > most:
            limit = "an hour" if most == 3600 else f"{most / 86400:g} days" if most > 86400 else format_seconds(most)
            raise bad_usage(flag, f"{value} is over {limit}, the limit.", "Give a shorter time.")
        return count

    return parse


def byte_count(flag: str, value: object) -> int:
    """Parse a size. A number is in bytes. Text must have a unit, and no comma, which may separate thousands."""
    text = str(value)
    count = None if "," in text else parse_bytes(text, None if isinstance(value, str) else "")
    if count is None or count <= 0:
        raise bad_value(flag, value, "an amount of memory", "Write 40GB or 512MiB.")
    return max(int(count), 1)


def names_from(known: Collection[str], what: str) -> Parser:
    """Return a parser of a list of these names: with commas between them, or as a Python list. Case is ignored."""

    def parse(flag: str, value: object) -> tuple[str, ...]:
        items = value if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
        names = [name.strip().lower() for item in items for name in str(item).split(",")]
        for name in (name for name in names or [""] if name not in known):
            raise bad_value(flag, name, what, f"Write any of: {', '.join(known)}.")
        return tuple(name for name in known if name in names)

    return parse


def _number_or_text(value: object) -> str:
    return f"{value:.12g}" if isinstance(value, float) else str(value)


class Option(NamedTuple):
    """How a field is given and explained. An option without a `metavar` is a switch."""

    help: str
    metavar: str = ""
    parse: Parser = switch
    # Writes a value so that `parse` reads it back.
    show: Callable[[Any], str] = _number_or_text
    # The heading under which the help lists it.
    group: str | None = None
    short_flag: str | None = None
    # Whether it is given by position. A field that holds a tuple takes all the positions.
    is_argument: bool = False
    # The fields that cannot be given with it.
    excludes: tuple[str, ...] = ()
    # Set if the flag may be repeated. It splits the field's value into its entries, each of which `show` writes.
    entries: Callable[[Any], tuple[Any, ...]] | None = None


def choice(help: str, choices: Any, group: str | None = None, **more: Any) -> Option:
    """Declare an option that takes one of these words, given as a tuple or a Literal type."""
    words: tuple[str, ...] = get_args(choices) or tuple(choices)

    def parse(flag: str, value: object) -> str:
        if not isinstance(value, str) or value not in words:
            raise bad_value(flag, value, "one of its values", f"Write {' or '.join(words)}.")
        # A subclass of str, such as NumPy's, could not be sent to the ranks.
        return words[words.index(value)]

    return Option(help, "|".join(words), parse, group=group)._replace(**more)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def only_value(flag: str, words: Sequence[str] | None, parse: Parser) -> str | None:
    """Return the word of a flag that takes one value. It may be repeated only with the same value."""
    if not words:
        return None
    first, *others = words
    for other in others:
        if parse(flag, other) != parse(flag, first):
            evidence = f"It is given as {first[:60]!r} and as {other[:60]!r}, and it takes one value."
            raise bad_usage(flag, evidence, "Give it once.")
    return first


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """The checked options of a command. A field without an `Option` is filled in by linproof itself."""

    @classmethod
    @cache
    def declared(cls) -> dict[str, Option]:
        """Return the options by their field names, in the order of the help."""
        # typing.get_type_hints would cost a health check a millisecond for each record.
        hints = [each for base in cls.__mro__ for each in vars(base).get("__annotations__", {}).items()]
        found = [(name, hint.__metadata__[0]) for name, hint in hints if hasattr(hint, "__metadata__")]
        groups = list(dict.fromkeys(option.group for _, option in found))
        return dict(sorted(found, key=lambda each: groups.index(each[1].group)))

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Return the default of each field that has one."""
        pairs = zip(reversed(cls.__struct_fields__), reversed(cls.__struct_defaults__), strict=False)
        return {name: value for name, value in pairs if value is not msgspec.NODEFAULT}

    @classmethod
    def parse(cls, /, **given: object) -> Self:
        """Check values as they are typed or passed, and make the record. None stands for the default."""
        declared, defaults = cls.declared(), cls.defaults()
        for name in given.keys() - declared.keys():
            raise bad_usage(name, "There is no such argument.", f"The arguments are: {', '.join(declared)}.")
        values = {name: declared[name].parse(flag_of(name), each) for name, each in given.items() if each is not None}
        for name, option in declared.items():
            if values.get(name, ()) == () and name not in defaults:
                raise bad_usage(flag_of(name), "It is required.", "Give it a value.")
            for other in option.excludes:
                if all(each in values and values[each] is not False for each in (name, other)):
                    raise bad_usage(flag_of(name), f"It cannot be used with {flag_of(other)}.", "Give one of them.")
        return cls(**values).completed(values)

    @classmethod
    def from_command_line(cls, given: Mapping[str, Any]) -> Self:
        """Make the record from a parser's values, in which each flag that takes a value has a list of its words."""
        values = {name: given[name] for name in cls.declared()}
        for name, option in cls.declared().items():
            if option.entries:
                values[name] = values[name] or None
            elif option.metavar and not option.is_argument:
                values[name] = only_value(flag_of(name), values[name], option.parse)
        return cls.parse(**values)

    def completed(self, given: Mapping[str, object]) -> Self:
        """Check the options against each other, and fill in the other fields. A subclass may override it."""
        return self

    def part(self, record: type[Record]) -> Record:
        """Return the fields that a base class has, as a record of that class."""
        return record(**{name: getattr(self, name) for name in record.__struct_fields__})

    @classmethod
    def with_argument_names(cls, text: str) -> str:
        """Rewrite the flags in a message as Python's arguments, except where they are part of a shell command."""

        def rewrite(match: re.Match[str]) -> str:
            name, value = (match[1] or "").replace("-", "_"), match[2] or ""
            if (option := cls.declared().get(name)) is None:
                return match[0]
            if not option.metavar:
                return f"{name}=True{match[0][len(name) + 2 :]}" if match[0] != text else name
            if value.isdigit() or (value.islower() and value in option.metavar.split("|")):
                return f"{name}={value if value.isdigit() else repr(value)}"
            return name if value.isupper() else name + match[0][len(name) + 2 :]

        return re.sub(_SHELL_COMMAND + r"|(?<![\w-])--([a-z][a-z-]*)(?: (\w+))?", rewrite, text)

    def _changed(self) -> list[tuple[str, Option, Any]]:
        """Return the name, option and value of each field that differs from its default."""
        fields = ((name, option, getattr(self, name)) for name, option in self.declared().items())
        return [(name, option, value) for name, option, value in fields if value != self.defaults().get(name)]

    def as_words(self) -> list[str]:
        """Return the command-line arguments that give this record."""
        words = []
        for name, option, value in self._changed():
            if option.is_argument:
                names = value if isinstance(value, tuple) else (value,)
                words += [f"./{each}" if each.startswith("-") else each for each in names]
            elif option.metavar:
                for each in option.entries(value) if option.entries else (value,):
                    words += [flag_of(name), option.show(each)]
            else:
                words.append(flag_of(name))
        return words

    def as_keywords(self) -> str:
        """Return the arguments of a Python call that give this record."""

        def passed(option: Option, value: Any) -> object:
            entries = option.entries(value) if option.entries else (value,)
            shown = [each if isinstance(each, int) else option.show(each) for each in entries]
            return shown if shown[1:] else shown[0]

        return ", ".join(f"{name}={passed(option, value)!r}" for name, option, value in self._changed())


JsonFile = Annotated[
    str | None, Option("Also write JSON to this file. `-` is stdout, in place of the text.", "FILE", path)
]
