"""The folder that stores a node's history, acknowledgements and restore points."""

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

_ROOT_FOLDER = Path("/var/lib/linproof")
_HISTORY, _ACKNOWLEDGED, _BURNS = "history.json", "acknowledged.json", "burns.json"
_MOST_BURNS = 32
Record = TypeVar("Record", History, Acknowledgement)


def shared_state_folder() -> Path:
    """Return the folder that holds a subfolder for each node."""
    if chosen := os.environ.get("LINPROOF_STATE"):
        return Path(chosen)
    user_folder = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "linproof")
    return _ROOT_FOLDER if os.geteuid() == 0 else user_folder


def state_folder() -> Path:
    """Return this node's folder. It has the host's name, since nodes may share a home directory."""
    return shared_state_folder() / socket.gethostname()


def save(name: str, record: msgspec.Struct) -> None:
    path = state_folder() / name
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, document(**msgspec.structs.asdict(record)))
    except OSError as error:
        evidence = f"It cannot be written: {error.strerror}."
        fix = "Set LINPROOF_STATE to a folder that you may write to."
        raise LinproofError(Finding("state-unwritable", "fail", str(path), evidence, fix)) from None


def _load_for_boot(path: Path, kind: type[Record], boot_id: str | None) -> Record:
    """Return the stored record, or an empty one if the file is damaged or comes from another boot."""
    with contextlib.suppress(OSError, ValueError):
        stored: Record = read_stored(path, kind)
        if stored.boot_id == boot_id:
            return stored
    return kind(boot_id)


def load_history(boot_id: str | None) -> History:
    return _load_for_boot(state_folder() / _HISTORY, History, boot_id)


def save_history(history: History) -> None:
    save(_HISTORY, history)


def load_acknowledgement(boot_id: str | None) -> Acknowledgement:
    """Return this user's acknowledgement joined with root's, which applies to every user."""
    folders = state_folder(), _ROOT_FOLDER / socket.gethostname()
    own, roots = (_load_for_boot(folder / _ACKNOWLEDGED, Acknowledgement, boot_id) for folder in folders)
    return own.joined(roots)


def save_acknowledgement(repaired: Acknowledgement) -> None:
    save(_ACKNOWLEDGED, repaired)


class _Burns(msgspec.Struct):
    ids: tuple[str, ...]


def note_burn(campaign_id: str) -> tuple[str, ...]:
    """Record that this campaign is running here, and return the ids of the earlier ones that are known."""
    earlier: tuple[str, ...] = ()
    with contextlib.suppress(OSError, ValueError):
        earlier = tuple(each for each in read_stored(state_folder() / _BURNS, _Burns).ids if each != campaign_id)
    with contextlib.suppress(LinproofError):
        save(_BURNS, _Burns((*earlier, campaign_id)[-_MOST_BURNS:]))
    return earlier
