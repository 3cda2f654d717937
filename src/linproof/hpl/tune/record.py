"""The settings that are compared, what is known of each, and the events that report it."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import msgspec

from linproof.backends.comm.base import TransportChoice
from linproof.hpl.events import Noted, Planned, Stopped
from linproof.hpl.options import RankOrder


class Setting(msgspec.Struct, frozen=True):
    nb: int
    p: int
    q: int
    pmap: RankOrder
    transport: TransportChoice

    @property
    def has_rank_order(self) -> bool:
        """Whether `pmap` matters. In a single row or column both orders are the same."""
        return self.p > 1 and self.q > 1

    @property
    def label(self) -> str:
        order = f", {self.pmap}-major" if self.has_rank_order else ""
        over = "" if self.transport == "auto" else f", over {self.transport}"
        return f"NB = {self.nb}, {self.p}x{self.q}{order}{over}"


class Candidate(msgspec.Struct, frozen=True):
    """A setting, and the estimate of its rate. Its solves are never checked, so it is not a result."""

    setting: Setting
    n: int
    status: Literal["timed", "not-tried", "does-not-fit", "refused"]
    model_gflops: float | None = None
    method: Literal["windows", "whole"] | None = None
    # Each trial's estimate of the time of a whole solve, and the rate at their median.
    estimated_seconds: tuple[float, ...] = ()
    estimated_gflops: float | None = None

    @property
    def spread(self) -> float | None:
        """The range of the trials, as a fraction of the shortest. Of four or more, the slowest is left out."""
        times = sorted(self.estimated_seconds)
        times = times[:-1] if times[3:] else times
        return max(times) / min(times) - 1 if times[1:] else None


class Standings(msgspec.Struct, frozen=True, tag=True):
    """All that is known so far. It is sent before each trial, and at the end."""

    # Those that were timed come first, from the fastest down.
    candidates: tuple[Candidate, ...] = ()
    # What linproof would choose untuned, and what it now recommends.
    default: Candidate | None = None
    best: Candidate | None = None
    # The fraction by which the fastest must beat the default.
    noise: float | None = None
    is_final: bool = False

    @property
    def timed(self) -> list[Candidate]:
        return [each for each in self.candidates if each.status == "timed"]


class Trying(msgspec.Struct, frozen=True, tag=True):
    """A trial has begun, or is still running."""

    setting: Setting
    # Counted from 1.
    trial: int


TuneEvent: TypeAlias = Planned | Trying | Standings | Noted | Stopped
TuneListener: TypeAlias = Callable[[TuneEvent], None]
