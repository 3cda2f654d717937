"""Sharp swings between idle and full power, which find weak power supplies.

Each GPU has its own process, and all follow the node's clock, so they are in step. Each node has another phase, so
that some nodes idle while others work, and the site's feed sees no swing.
"""

import time
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from linproof.hardware.machine import Gpu
from linproof.hardware.precision import Precision, precisions_of
from linproof.workloads.base import Workload
from linproof.workloads.gemm import Gemm
from linproof.workloads.measurement import Measurement

# A supply may be weak at one frequency only, so the period changes. Each lasts a whole number of its cycles.
_PERIODS, _SECONDS_OF_A_PERIOD = (2.0, 0.5, 0.125), 2.0


def phase_of(position: int) -> float:
    """Return the phase of a node: 0, 1/2, 1/4, 3/4 and so on. Neighbours, which share a feed, balance each other."""
    return sum((position >> bit & 1) / (2 << bit) for bit in range(position.bit_length()))


def idle_seconds(now: float, phase: float) -> float:
    """Return how long a node is still to idle at this Unix time. It works in the first half of each cycle."""
    period = _PERIODS[int(now / _SECONDS_OF_A_PERIOD) % len(_PERIODS)]
    position = (now / period + phase) % 1
    return 0 if position < 0.5 else min((1 - position) * period, _SECONDS_OF_A_PERIOD - now % _SECONDS_OF_A_PERIOD)


def _precision(gpu: Gpu) -> Precision:
    return "fp16" if "fp16" in precisions_of(gpu) else "fp32"


class PowerSwing(Workload, frozen=True, kw_only=True):
    name = "power-swing"
    unit = "swings"

    # The node's `phase_of`.
    phase: float = 0.0

    @classmethod
    def replay(cls, made: Measurement) -> str:
        return "If it is right under a steady load, suspect the node's power supplies."

    def measure_all(self, gpus: Sequence[Gpu]) -> Iterator[Measurement]:
        swings = 0

        def pause() -> None:
            nonlocal swings
            swings += idle_seconds(time.time(), self.phase) > 0
            while seconds := idle_seconds(time.time(), self.phase):
                time.sleep(seconds)

        gemm = Gemm(seconds=max(self.seconds, len(_PERIODS) * _SECONDS_OF_A_PERIOD), seed=self.seed)
        [made] = gemm.measure_precision(gpus, _precision(gpus[0]), pause=pause)
        wrong = made.wrong and f"{made.wrong}, {made.detail}"
        yield replace(made, test=self.name, variant="", detail="", value=swings, unit=self.unit, wrong=wrong)
