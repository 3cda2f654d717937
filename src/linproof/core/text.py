"""Converting bytes to text and back, and formatting counts, names and commands.

There is one rule for bytes that are not UTF-8. Reading keeps them, as Python does in file names, so that a name or a
comment can be written back unchanged. Text that is shown has a backslash escape in their place.
"""

import re
import shlex
from collections.abc import Sequence

_MOST_NAMED = 4
# The `errors` argument wherever text is read.
KEEP_BYTES = "surrogateescape"


def decode(data: bytes) -> str:
    return data.decode(errors=KEEP_BYTES)


def encode(text: str) -> bytes:
    """Return the bytes that this text was read from."""
    return text.encode(errors=KEEP_BYTES)


def escaped(text: str) -> str:
    """Return valid Unicode, with a backslash escape for each byte that was not UTF-8."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def name_hosts(hosts: tuple[str, ...] | list[str], separator: str = ", ") -> str:
    more = len(hosts) - _MOST_NAMED
    return separator.join(hosts[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def name_subjects(subjects: Sequence[str]) -> str:
    """List the first few GPUs or nodes. A GPU keeps its serial and addresses only if it is the only one."""
    return name_hosts([each.partition(" (")[0] if subjects[1:] else each for each in subjects], "; ")


def shown_command(words: Sequence[str]) -> str:
    """Return a user's command as a shell line, with its credentials masked."""
    # Imported late, so that `bind` loads it only for a message.
    from linproof.core.credentials.masking import masked_command

    return shlex.join(masked_command(words))


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot control the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)
