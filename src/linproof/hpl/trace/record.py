"""The records of a traced test: its summary, and the spans that go to the file."""

from typing import Literal, TypeAlias

import msgspec

Cause: TypeAlias = Literal["slower", "slower-at-times", "more-work", "none", "not-shown"]


class Breakdown(msgspec.Struct, frozen=True):
    """Seconds by activity. An instant counts once, for the first of these that is running."""

    panel: float
    solve: float
    update: float
    substitution: float
    swap: float
    broadcast: float
    idle: float

    @property
    def waiting(self) -> float:
        """The seconds in which no computation was running."""
        return self.swap + self.broadcast + self.idle


class RankSummary(msgspec.Struct, frozen=True):
    rank: int
    host: str
    gpu: int | None
    row: int
    column: int
    seconds: Breakdown
    update_flops: float
    # The flops over `seconds.update`. None for a rank that had no update.
    update_gflops: float | None


class Holdup(msgspec.Struct, frozen=True):
    """Which ranks held up the others, and why."""

    cause: Cause
    # The worst comes first.
    ranks: tuple[int, ...] = ()
    # The first rank's update rate over the median. If no rank is named, that of the slowest.
    relative_rate: float | None = None
    # The first rank's update flops over the mean, and the update time that the cause has cost it.
    relative_work: float | None = None
    lost_seconds: float | None = None


class Sample(msgspec.Struct, frozen=True):
    """The steps of a test that the file holds."""

    steps: int
    # Steps 0, `stride`, 2 `stride` and so on are kept. None if there is no room for any.
    stride: int | None
    spans: int

    @property
    def label(self) -> str:
        if self.stride is None:
            return f"none of {self.steps:,} steps"
        return "every step" if self.stride == 1 else f"1 step in {self.stride:,}"


class TraceSummary(msgspec.Struct, frozen=True):
    """Where the time of one test went. It covers all steps, whichever of them the file holds."""

    # The index of the test's result among those of the run.
    result: int
    # The mean over the ranks.
    seconds: Breakdown
    holdup: Holdup
    sample: Sample
    ranks: tuple[RankSummary, ...]


class TrackSpan(msgspec.Struct, frozen=True, array_like=True):
    """A span as the file shows it."""

    # An activity, or a sentence that starts with "waiting".
    name: str
    step: int
    # These are whole microseconds since the start of the solve, so that no rounding can break the nesting.
    start: int
    stop: int
    flops: float = 0.0


class Track(msgspec.Struct, frozen=True):
    """Spans of one rank, in the order of their starts. Any two are disjoint, or one lies within the other."""

    name: str
    spans: list[TrackSpan]
