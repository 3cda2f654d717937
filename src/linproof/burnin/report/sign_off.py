"""What a signed report says beside its verdict: who orders what from whom, and when each burn ran."""

from datetime import UTC, datetime
from itertools import zip_longest

import msgspec

from linproof.burnin.analysis.interruptions import interruptions_of
from linproof.burnin.log import Log


class Contract(msgspec.Struct, frozen=True):
    """The words that the user has given. On the page, what is missing is a line to fill in."""

    site: str | None = None
    order: str | None = None
    vendor: str | None = None


class AttemptSummary(msgspec.Struct, frozen=True):
    """A burn's start, or one resume."""

    # The times of its first and last entries, in seconds since 1970. None if the campaign did not record them.
    began: float | None
    ended: float | None
    # Its time under load.
    seconds: float
    finished: bool
    # What stopped it. None if it finished, and for a last attempt that may still be running.
    stopped_by: str | None
    # The nodes that had restarted when the burn went on.
    restarted: tuple[str, ...]


def attempts_of(log: Log) -> list[AttemptSummary]:
    interruptions, found = iter(interruptions_of(log)), []
    for attempt, following in zip_longest(log.attempts, log.attempts[1:]):
        finished = attempt.ending is not None and attempt.ending.cut_by is None
        stop = None if finished or not (attempt.ending or following) else next(interruptions, None)
        cause, restarted = (stop.cause, stop.restarted) if stop else (None, ())
        found.append(
            AttemptSummary(attempt.began, attempt.ended, attempt.end - attempt.start, finished, cause, restarted)
        )
    return found


def format_time(seconds: float | None) -> str:
    return "not recorded" if seconds is None else f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"
