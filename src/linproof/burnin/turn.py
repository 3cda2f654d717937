"""The settings for one run of a phase."""

from collections.abc import Collection
from typing import NamedTuple

# How often the units run again, beside a suspect.
RERUNS = 5


class Turn(NamedTuple):
    seconds: float
    round: int = 0
    stagger: float = 0.0
    least_runs: int = 1
    # The hosts to run again. In a phase of pairs only they and their partners run. In other phases all nodes do.
    suspects: Collection[str] | None = None
