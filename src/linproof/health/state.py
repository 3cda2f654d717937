"""The folder in which a node's checks and settings are remembered."""

import contextlib
import os
import socket
from pathlib import Path
from typing import TypeVar

import msgspec

from linproof.core.errors import LinproofError
from linproof.core.files import document, read_stored, write_atomically
from linproof.core.finding import Finding
from linproof.health.history import Acknowledgement, History

_OF_ROOT = Path("/var/lib/linproof")
_HISTORY, _ACKNOWLEDGED, _BURNS = "history.json", "acknowledged.json", "burns.json"
_MOST_BURNS = 32
Remembered = TypeVar("Remembered", History, Acknowledgement)


def _of_this_node(folder: Path) -> Path:
    """Homes are shared between nodes."""
    return folder / socket.gethostname()


def shared_state_folder() -> Path:
    """The folder above each node's own."""
    if chosen := os.environ.get("LINPROOF_STATE"):
        return Path(chosen)
    of_user = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "linproof")
    return _OF_ROOT if os.geteuid() == 0 else of_user


def state_folder() -> Path:
    return _of_this_node(shared_state_folder())


def save(name: str, record: msgspec.Struct) -> None:
    path = state_folder() / name
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, document(**msgspec.structs.asdict(record)))
    except OSError as error:
        evidence = f"It cannot be written: {error.strerror}."
        fix = "Set LINPROOF_STATE to a folder that you may write to."
        raise LinproofError(Finding("state-unwritable", "fail", str(path), evidence, fix)) from None


def _of_boot(path: Path, kind: type[Remembered], boot_id: str | None) -> Remembered:
    """Counters start again with each boot, and so does a file that is damaged."""
    with contextlib.suppress(OSError, ValueError):
        stored: Remembered = read_stored(path, kind)
        if stored.boot_id == boot_id:
            return stored
    return kind(boot_id)


def load_history(boot_id: str | None) -> History:
    return _of_boot(state_folder() / _HISTORY, History, boot_id)


def save_history(history: History) -> None:
    save(_HISTORY, history)


def load_acknowledgement(boot_id: str | None) -> Acknowledgement:
    """Root's holds for every user."""
    own, of_root = (
        _of_boot(folder / _ACKNOWLEDGED, Acknowledgement, boot_id)
        for folder in (state_folder(), _of_this_node(_OF_ROOT))
    )
    return own.joined(of_root)


def save_acknowledgement(repaired: Acknowledgement) -> None:
    save(_ACKNOWLEDGED, repaired)


class _Burns(msgspec.Struct):
    ids: tuple[str, ...]


def note_burn(campaign_id: str) -> tuple[str, ...]:
    """Remember that this campaign runs here now, and return the others that have, as far as that is known."""
    earlier: tuple[str, ...] = ()
    with contextlib.suppress(OSError, ValueError):
        earlier = tuple(each for each in read_stored(state_folder() / _BURNS, _Burns).ids if each != campaign_id)
    with contextlib.suppress(LinproofError):
        save(_BURNS, _Burns((*earlier, campaign_id)[-_MOST_BURNS:]))
    return earlier
