"""A campaign's folder: campaign.json, and a folder for each attempt with a numbered file for each entry.

No file but campaign.json is ever changed, none is appended to, and no two attempts share a folder. So neither a
kill nor a shared file system can leave half an entry, or count one twice.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import msgspec
from msgspec.structs import replace

from linproof.burnin.log import Log
from linproof.burnin.masking import mask_log
from linproof.burnin.records import Campaign, Entry
from linproof.core.errors import LinproofError, bad_usage
from linproof.core.files import FORMAT, document, is_taken, read_stored, stored_bytes, to_json, write_atomically
from linproof.core.finding import Finding

_CAMPAIGN = "campaign.json"
_ENTRIES_PER_FOLDER = 1000
_WRITERS = 16


def campaign_file(folder: str) -> str:
    return os.path.join(folder, _CAMPAIGN)


def holds_campaign(folder: str) -> bool:
    return os.path.lexists(campaign_file(folder))


def read_campaign(folder: str) -> Campaign:
    if not holds_campaign(folder):
        raise bad_usage(folder, f"It holds no {_CAMPAIGN}.", "Name the folder that `linproof burn --out` was given.")
    try:
        campaign: Campaign = read_stored(campaign_file(folder), Campaign)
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


def _read_attempt(attempt: str, least: int, log: Log) -> int:
    """Add its entries to the log. Return how many it should hold, which is `least` or more."""
    expected, decoder = 0, msgspec.json.Decoder(Entry, strict=False)
    log.begin_attempt()
    for _, shard in _numbered(attempt, r"([0-9]{1,9})") if os.path.isdir(attempt) else ():
        for number, path in _numbered(shard, r"([0-9]{1,12})\.json"):
            if number >= expected:
                log.damaged += _absent(attempt, expected, number)
                expected = number + 1
                try:
                    log.add(decoder.decode(stored_bytes(path)))
                except (OSError, ValueError, RecursionError, msgspec.DecodeError):
                    log.damaged.append(path)
    log.damaged += _absent(attempt, expected, least)
    return max(expected, least)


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
        write_atomically(Path(campaign_file(log.folder)), document(**msgspec.to_builtins(campaign)))
    log.campaign = campaign


class Attempt:
    """One start or resume of a burn. What it stores is added to `log` too."""

    def __init__(self, log: Log) -> None:
        self.log, self._folder, self._numbers = log, Path(log.folder), count()
        self._unwritten: list[tuple[Entry, int]] = []
        self._own = self._folder / f"sitting-{len(log.entry_counts) + 1}"
        # The attempt's folder must exist before campaign.json counts it.
        save_campaign(log, log.campaign)
        with _writing_to(self._folder):
            self._own.mkdir()
        save_campaign(log, replace(log.campaign, entry_counts=tuple(log.entry_counts)))
        log.begin_attempt()

    def _write(self, entry: Entry, number: int) -> None:
        path = self._own / f"{number // _ENTRIES_PER_FOLDER:04}" / f"{number:07}.json"
        path.parent.mkdir(exist_ok=True)
        # As valid Unicode, since msgspec's decoder takes nothing else and a large burn needs its speed.
        text = to_json({"format": FORMAT, **msgspec.to_builtins(entry)}, as_unicode=True)
        write_atomically(path, f"{text}\n".encode())

    def store(self, entries: Sequence[Entry]) -> None:
        """Write the entries in parallel, since a shared file system is slow for each file."""
        # If this is interrupted, the next call writes them. A gap in the numbers would count as lost entries.
        self._unwritten += zip(entries, self._numbers, strict=False)
        with _writing_to(self._folder), ThreadPoolExecutor(_WRITERS) as writers:
            list(writers.map(lambda each: self._write(*each), self._unwritten))
        written, self._unwritten = self._unwritten, []
        for entry, _ in written:
            self.log.add(entry)
