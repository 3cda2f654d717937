"""A campaign's folder: campaign.json, and a folder for each attempt with a numbered file for each batch of entries.

No file but campaign.json is ever changed, none is appended to, and no two attempts share a folder. So neither a
kill nor a shared file system can leave half an entry, or count one twice. In format 1 each entry has its own file.
"""

import contextlib
import os
import re
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from linproof.burnin.batches import FORMAT, Batch, LikeRuns, batches_of
from linproof.burnin.log import Log
from linproof.burnin.masking import mask_log
from linproof.burnin.records import Campaign, Entry
from linproof.burnin.runs import RunRows
from linproof.core.errors import LinproofError, bad_usage
from linproof.core.files import document, is_taken, parse_stored, stored_bytes, write_atomically
from linproof.core.finding import Finding
from linproof.core.garbage import without_full_collections
from linproof.core.parallel import map_in_processes

_CAMPAIGN = "campaign.json"
_FILES_PER_FOLDER = 1000
# Other processes decode a large campaign. Two keep up with the one that fills the log, and more only take memory.
_FILES_A_PROCESS, _MOST_PROCESSES = 1000, 2
_DECODER = msgspec.json.Decoder(Batch | Entry, strict=False)


def campaign_file(folder: str) -> str:
    return os.path.join(folder, _CAMPAIGN)


def holds_campaign(folder: str) -> bool:
    return os.path.lexists(campaign_file(folder))


def read_campaign(folder: str) -> Campaign:
    if not holds_campaign(folder):
        raise bad_usage(folder, f"It holds no {_CAMPAIGN}.", "Name the folder that `linproof burn --out` was given.")
    try:
        campaign: Campaign = parse_stored(stored_bytes(campaign_file(folder)).decode(), Campaign, FORMAT)
    except (OSError, ValueError) as error:
        fix = "Upgrade linproof if it is newer, or else restore it from a copy."
        raise bad_usage(campaign_file(folder), f"It cannot be read: {error}.", fix) from None
    return campaign


def _numbered(folder: str, pattern: str) -> list[tuple[int, str]]:
    """Return the number and path of each name that fits the pattern. Drafts and people's copies do not."""
    found = ((re.fullmatch(pattern, name), name) for name in os.listdir(folder))
    return sorted((int(match[1]), os.path.join(folder, name)) for match, name in found if match)


def _absent(attempt: str, first: int, end: int) -> list[str]:
    return [f"{attempt}: {first}" + (f" to {end - 1}" if end > first + 1 else "")] if end > first else []


class _Contents(NamedTuple):
    """What one file holds, and the time at which it was stored. Format 1 has no time."""

    entries: list[Entry | RunRows]
    time: float | None = None

    def add_to(self, log: Log) -> None:
        for entry in self.entries:
            log.add(entry, self.time)


def _contents_of(batch: Batch) -> _Contents:
    return _Contents([RunRows.of(each) if isinstance(each, LikeRuns) else each for each in batch.entries], batch.time)


def _read_file(path: str) -> _Contents | None:
    """Return None if the file is damaged, or cannot be read."""
    try:
        stored = _DECODER.decode(stored_bytes(path))
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return None
    return _contents_of(stored) if isinstance(stored, Batch) else _Contents([stored])


def _read_attempt(attempt: str, least: int, log: Log) -> int:
    """Add its entries to the log. Return how many files it should hold, which is `least` or more."""
    expected, paths = 0, []
    for _, shard in _numbered(attempt, r"([0-9]{1,9})") if os.path.isdir(attempt) else ():
        for number, path in _numbered(shard, r"([0-9]{1,12})\.json"):
            if number >= expected:
                log.damaged += _absent(attempt, expected, number)
                expected = number + 1
                paths.append(path)
    log.begin_attempt()
    decoded = map_in_processes(_read_file, paths, items_a_process=_FILES_A_PROCESS, most_processes=_MOST_PROCESSES)
    for path, contents in zip(paths, decoded, strict=True):
        # Where a run ran is decoded only as it is added.
        with contextlib.suppress(ValueError, RecursionError, msgspec.DecodeError):
            if contents:
                contents.add_to(log)
                continue
        log.damaged.append(path)
    log.damaged += _absent(attempt, expected, least)
    return max(expected, least)


@without_full_collections()
def load(folder: str) -> Log:
    log = Log(read_campaign(folder), folder)
    counts = log.campaign.entry_counts
    try:
        found = dict(_numbered(folder, r"sitting-([0-9]{1,5})"))
        last = max(len(counts) + bool(counts), *found, 0)
        for number in range(1, last + 1):
            attempt = found.get(number, os.path.join(folder, f"sitting-{number}"))
            least = counts[number - 1] if number <= len(counts) else 0 if number in found else 1
            log.entry_counts.append(_read_attempt(attempt, least, log))
    except OSError as error:
        evidence = f"It cannot be read: {error.strerror}."
        raise bad_usage(str(error.filename), evidence, "Check its permissions.") from None
    mask_log(log)
    return log


@contextlib.contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kept = " What is stored there is whole." if holds_campaign(str(folder)) else ""
        evidence = f"It cannot be written: {error.strerror}.{kept}"
        fix = "Make room, or name a folder that you may write to. --resume continues a burn that has begun."
        raise LinproofError(Finding("write-failed", "fail", str(folder), evidence, fix)) from None


@contextlib.contextmanager
def locked(folder: str) -> Iterator[None]:
    """Lock the folder against a second burn, if the file system has locks."""
    with contextlib.ExitStack() as closing:
        with _writing_to(Path(folder)):
            Path(folder).mkdir(parents=True, exist_ok=True)
            lock = closing.enter_context(open(Path(folder, "lock"), "a"))
        if is_taken(lock):
            raise bad_usage(folder, "Another burn is running in it.", "Wait for it, or name another folder.")
        yield


def save_campaign(log: Log, campaign: Campaign) -> None:
    with _writing_to(Path(log.folder)):
        write_atomically(Path(campaign_file(log.folder)), document(format=FORMAT, **msgspec.to_builtins(campaign)))
    log.campaign = campaign


class Attempt:
    """One start or resume of a burn. What it stores is added to `log` too."""

    def __init__(self, log: Log) -> None:
        self.log, self._folder = log, Path(log.folder)
        # How many files it has written. What is still to be written is entries, and batches with their contents.
        self.files = 0
        self._unpacked: list[Entry] = []
        self._unwritten = deque[tuple[Batch, bytes]]()
        self._own = self._folder / f"sitting-{len(log.entry_counts) + 1}"
        # The attempt's folder must exist before campaign.json counts it.
        save_campaign(log, log.campaign)
        with _writing_to(self._folder):
            self._own.mkdir()
        save_campaign(log, replace(log.campaign, entry_counts=tuple(log.entry_counts)))
        log.begin_attempt()

    def store(self, entries: Sequence[Entry], now: float | None = None) -> None:
        """Write the entries, with this time or else the clock's."""
        # If this is interrupted, the next call writes them. A gap in the numbers would count as lost entries.
        self._unpacked += entries
        packed = batches_of(self._unpacked, round(time.time() if now is None else now, 3))
        self._unwritten, self._unpacked = deque((*self._unwritten, *packed)), []
        while self._unwritten:
            path = self._own / f"{self.files // _FILES_PER_FOLDER:04}" / f"{self.files:07}.json"
            with _writing_to(self._folder):
                path.parent.mkdir(exist_ok=True)
                write_atomically(path, self._unwritten[0][1])
            (batch, _), self.files = self._unwritten.popleft(), self.files + 1
            _contents_of(batch).add_to(self.log)
