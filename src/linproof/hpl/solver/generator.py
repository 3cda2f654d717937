"""netlib's random matrix, for any set of rows and columns.

One linear congruential stream fills [A | b] by columns. Jumping m steps is an affine map of the state, so
the state at (i, j) is the jump by j * N applied to the state at (i, 0): an outer product.
"""

import numpy as np

from linproof.backends.device import HostArray

_MULTIPLIER = 6364136223846793005
_MODULUS = 1 << 64


def jumps(steps: HostArray) -> tuple[HostArray, HostArray]:
    """Return (a, c) for each number of steps, such that s -> a * s + c advances the stream by that many."""
    multipliers, increments = np.ones(len(steps), np.uint64), np.zeros(len(steps), np.uint64)
    a, c = _MULTIPLIER, 1
    for bit in range(int(steps.max(initial=0)).bit_length()):
        chosen = (steps >> bit) & 1 == 1
        multipliers[chosen] *= np.uint64(a)
        increments[chosen] = increments[chosen] * np.uint64(a) + np.uint64(c)
        a, c = a * a % _MODULUS, (a * c + c) % _MODULUS
    return multipliers, increments


def states_after(seed: int, multipliers: HostArray, increments: HostArray) -> HostArray:
    states: HostArray = multipliers * np.uint64(seed) + increments
    return states


def first_column_states(rows: HostArray, seed: int) -> HostArray:
    return states_after(seed, *jumps(rows + 1))


def column_jumps(columns: HostArray, n: int) -> tuple[HostArray, HostArray]:
    return jumps(columns * n)
