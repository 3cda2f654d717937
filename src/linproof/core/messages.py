"""How linproof's processes communicate: an order as one command-line argument, and messages as lines of JSON."""

import base64
import sys
import zlib
from typing import Any

from linproof.core.files import from_json, to_json

# Distinguishes a message from what libraries and launchers write to stdout.
MARK = "@linproof "


def module_command(module: str, order: object = None) -> list[str]:
    """Return the command that runs a module of this installation, with an order for `read_order`.

    The order is one word of letters and digits, which no launcher's quoting can harm. `-P` keeps the user's folder
    off the import path.
    """
    word = base64.b32encode(zlib.compress(to_json(order).encode())).decode().rstrip("=")
    return [sys.executable, "-P", "-m", module, *([] if order is None else [word])]


def read_order(kind: Any) -> Any:
    """Return the order that `module_command` has given to this process."""
    word = sys.argv[1]
    return from_json(zlib.decompress(base64.b32decode(word + "=" * (-len(word) % 8))).decode(), kind)


def as_line(message: object) -> str:
    return f"{MARK}{to_json(message)}\n"


def send(message: object) -> None:
    """Send a message to the process that has started this one."""
    sys.stdout.write(as_line(message))
    sys.stdout.flush()


def split_line(line: str, kind: Any) -> tuple[str, Any]:
    """Return the line's ordinary text, and its message or None."""
    text, mark, message = line.partition(MARK)
    try:
        return text, from_json(message, kind) if mark else None
    except ValueError:  # Its writer died in the middle of the line.
        return text, None
