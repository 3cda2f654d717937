"""What passes between linproof and the ranks that it starts: an order in, lines of JSON out."""

import base64
import contextlib
import sys
import zlib
from collections.abc import Callable
from typing import Any

from linproof.core.files import from_json, to_json
from linproof.hpl.events import Order

# Libraries and launchers write to stdout too.
_MARK = "@linproof "


def rank_program(order: object, module: str = "linproof.hpl") -> list[str]:
    """One plain word, which no launcher's quoting can harm. -P keeps the user's folder off the import path."""
    word = base64.b32encode(zlib.compress(to_json(order).encode())).decode().rstrip("=")
    return [sys.executable, "-P", "-m", module, word]


def read_order(word: str, kind: Any = Order) -> Any:
    return from_json(zlib.decompress(base64.b32decode(word + "=" * (-len(word) % 8))).decode(), kind)


def as_line(message: object) -> str:
    return f"{_MARK}{to_json(message)}\n"


def send(message: object) -> None:
    sys.stdout.write(as_line(message))
    sys.stdout.flush()


def receive(line: str, kind: Any, on_text: Callable[[str], object] | None = None) -> Any:
    """The message on this line, if there is a whole one. Any other text goes to `on_text`, or else to stderr."""
    text, mark, message = line.partition(_MARK)
    # A full or closed stderr must not cost the results.
    with contextlib.suppress(OSError):
        (on_text or sys.stderr.write)(text)
    try:
        return from_json(message, kind) if mark else None
    except ValueError:  # Cut short by the death of its writer.
        return None
