"""The timeline of one rank's solve."""

from typing import Literal, TypeAlias

import msgspec

Activity: TypeAlias = Literal["panel", "broadcast", "swap", "solve", "update", "substitution"]


class Span(msgspec.Struct, frozen=True, array_like=True):
    """One activity on one of a device's work queues.

    Spans of different queues overlap, and a solve may lie within a swap of its queue. A broadcast or a swap includes
    its wait for other ranks.
    """

    activity: Activity
    # The block column that is being eliminated.
    step: int
    queue: int
    # These are in seconds since the barrier at which the solve started, by the device's clock.
    start: float
    stop: float
    # The floating-point operations of an update.
    flops: float = 0.0
