"""Reading users' text files, and reading and writing versioned JSON documents."""

import codecs
import contextlib
import errno
import fcntl
import json
import math
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, ClassVar, Literal

import msgspec

from linproof.core.errors import bad_usage
from linproof.core.text import decode, escaped
from linproof.core.version import __version__

FORMAT = 1
STORED_LIMIT_BYTES = 64 << 20


def read_text(path: str, limit_bytes: int, kind: str, *, if_unread: str = "") -> str:
    """Read a text file, or raise UsageError.

    `kind` says what the file should be, such as "an HPL.dat". `if_unread` is the fix if it cannot be opened.
    """
    return as_text(read_start(path, limit_bytes + 1, kind, if_unread=if_unread), path, limit_bytes, kind)


def read_start(path: str, count: int, kind: str, *, if_unread: str = "") -> bytes:
    """Read a file's first `count` bytes, or raise UsageError. The other arguments are those of `read_text`."""
    try:
        with open(path, "rb") as file:
            return file.read(count)
    except OSError as error:
        fix = "Check its permissions." if isinstance(error, PermissionError) else if_unread or f"Name {kind}."
        raise bad_usage(path, f"cannot open file {path}: {error.strerror}.", fix) from None


def as_text(data: bytes, path: str, limit_bytes: int, kind: str) -> str:
    """Decode the content of a file. Raise UsageError if it is too long, or is not text."""
    if len(data) > limit_bytes:
        raise bad_usage(path, f"Over {limit_bytes >> 20} MiB, the limit for {kind}.", "Check the file's name.")
    if b"\0" in data:
        raise bad_usage(path, "Not plain text: it is binary, or UTF-16.", f"Save {kind} as UTF-8 or ASCII.")
    return decode(data.removeprefix(codecs.BOM_UTF8))


def _strict(value: Any, text_of: Callable[[str], str]) -> Any:
    """Replace NaN and infinity, which JSON lacks, with "nan", "inf" and "-inf". Pass strings through `text_of`."""
    if isinstance(value, str):
        return text_of(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {key: _strict(item, text_of) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item, text_of) for item in value]
    return value


def to_json(value: object, indent: int | None = None, *, as_unicode: bool = False) -> str:
    """Return strict JSON. Bytes that are not UTF-8 survive a round trip, unless `as_unicode` escapes them."""
    return json.dumps(
        _strict(msgspec.to_builtins(value), escaped if as_unicode else str), indent=indent, allow_nan=False
    )


def _converted(fields: object, kind: Any) -> Any:
    """Convert parsed JSON to a type, or raise ValueError. It is not strict, so that "nan" becomes a number again."""
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def from_json(text: str, kind: Any) -> Any:
    return _converted(json.loads(text), kind)


def document(**fields: object) -> str:
    return to_json({"format": FORMAT, **fields}, indent=2) + "\n"


class Document(msgspec.Struct, frozen=True, kw_only=True):
    """The JSON document of a command. Its fields are the keys, `findings` among them. Its schema comes from it."""

    # The commands that write it, for messages.
    COMMANDS: ClassVar[str]
    # Keys that a document may lack, because an earlier release did not write them or they do not always apply.
    OPTIONAL_KEYS: ClassVar[tuple[str, ...]] = ()

    format: Literal[1] = 1
    version: str = __version__

    def to_json(self) -> str:
        """Return the text that `--json` writes."""
        return to_json(self, indent=2, as_unicode=True) + "\n"


def _whole_number(digits: str) -> int:
    if len(digits) > 20:
        raise ValueError("a number in it has over 20 digits, the limit")
    return int(digits)


# msgspec's decoder refuses the escapes of a name that is not UTF-8.
_decode = json.JSONDecoder(parse_int=_whole_number).decode


def parse_stored(text: str, kind: Any, newest: int = FORMAT) -> Any:
    """Parse a document that linproof has written. Raises ValueError, whose text is the second half of a sentence."""
    try:
        fields = _decode(text)
    except RecursionError:
        raise ValueError("its parts are nested too deeply") from None
    version = fields.get("format") if isinstance(fields, dict) else None
    if not isinstance(version, int | float):
        raise ValueError('it has no "format" number, so linproof did not write it')
    if version > newest:
        raise ValueError(f"it has format {version}, from a newer linproof, and this one reads {newest}")
    return _converted(fields, kind)


def stored_bytes(path: str | Path) -> bytes:
    """Read a file that linproof has written. Raises OSError or ValueError."""
    status = os.stat(path)
    # Opening a FIFO would never return.
    if not stat.S_ISREG(status.st_mode) or status.st_size > STORED_LIMIT_BYTES:
        raise ValueError(f"it is no plain file of at most {STORED_LIMIT_BYTES >> 20} MiB, the limit")
    with open(path, "rb", buffering=0) as file:
        return file.read().removeprefix(codecs.BOM_UTF8)


def read_stored(path: str | Path, kind: Any) -> Any:
    return parse_stored(stored_bytes(path).decode(), kind)


def is_taken(file: IO[str]) -> bool:
    """Try to lock a file, and return whether another process has the lock. Without file locks, return False."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def write_atomically(path: Path, text: str | bytes, before_replacing: Callable[[], None] = lambda: None) -> None:
    """Replace a file, and keep its mode and owner. A reader finds the old or the new content, never a part.

    If `before_replacing` raises, the old file stays.
    """
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        # Otherwise root could replace /dev/null.
        raise OSError(errno.EINVAL, "Not a plain file")
    draft = path.with_name(f".{path.name[:50]}.{os.urandom(4).hex()}")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(OSError):
                old = path.stat()
                os.fchmod(file.fileno(), old.st_mode & 0o777)
                os.fchown(file.fileno(), old.st_uid, old.st_gid)
            file.write(text if isinstance(text, bytes) else escaped(text).encode())
            file.flush()
            os.fsync(file.fileno())
        before_replacing()
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
