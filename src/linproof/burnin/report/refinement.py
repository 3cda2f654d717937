"""What a report gives beside each rate of HPL-MxP: the rate of the LU alone, and the steps of refinement."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from linproof.burnin.analysis.outliers import median_of
from linproof.burnin.records import StoredRun
from linproof.burnin.runs import Runs


class Refinement(NamedTuple):
    # The median rate of the LU alone, and the most steps that any run took.
    lu_rate: float | None = None
    iterations: int | None = None


def _lu_share(kind: StoredRun) -> float:
    return kind.lu_share or math.nan


def _iterations(kind: StoredRun) -> float:
    return kind.iterations or 0.0


def refinement_of(series: Sequence[Runs]) -> Refinement:
    """Sum up the good runs of some units. Each unit has the same weight in the median."""
    rates = (runs.rates / runs.each(_lu_share) for runs in series)
    levels = [median_of(known) for each in rates if (known := each[np.isfinite(each)]).size]
    if not levels:
        return Refinement()
    return Refinement(median(levels), int(max(runs.each(_iterations).max() for runs in series)))
