"""Counts, lists of names and commands, as text for people to read."""

import re
import shlex
from collections.abc import Sequence

_MOST_NAMED = 4


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def name_hosts(hosts: tuple[str, ...] | list[str], separator: str = ", ") -> str:
    more = len(hosts) - _MOST_NAMED
    return separator.join(hosts[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def name_subjects(subjects: Sequence[str]) -> str:
    """The first few GPUs or nodes. Only one alone keeps the serial and addresses that `describe_gpu` gives it."""
    return name_hosts([each.partition(" (")[0] if subjects[1:] else each for each in subjects], "; ")


def shown_command(words: Sequence[str]) -> str:
    """A user's command as a shell line, with its credentials masked."""
    # Here, so that `bind` loads it only when it has something to say.
    from linproof.core.credentials.masking import masked_command

    return shlex.join(masked_command(words))


def printable(text: str) -> str:
    """Users' files and names must not drive the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)
