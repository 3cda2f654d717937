"""The rates of HPL-MxP's own operations, for the cost model. docs/scaling.md gives the source of each."""

from typing import NamedTuple


class MixedRates(NamedTuple):
    """The rates of one rank, in seconds, bytes and operations."""

    # The update tends to `flops` as it gets deeper, and has half of it at `half_depth`.
    flops: float
    half_depth: float
    # Inverting the diagonal block takes 2 NB^3 operations, and a time for each column on the device and in Python.
    inversion_flops: float
    inversion_seconds_per_column: float
    python_seconds_per_column: float
    # The time to generate one entry of A again, and to multiply by it.
    generating_seconds: float

    def scaled(self, share: float) -> "MixedRates":
        """Return the rates of a device that has this share of the arithmetic."""
        return self._replace(
            flops=share * self.flops,
            inversion_flops=share * self.inversion_flops,
            generating_seconds=self.generating_seconds / share,
        )


H100 = MixedRates(
    # These two are fitted to 581, 621 and 643 TFLOP/s at depths of 2048, 4096 and 8192, on an H100 SXM at 700 W.
    flops=667e12,
    half_depth=302,
    # One inversion of order 4096 took 5.1 ms, all of it in Python, and its 32 leaves alone 1.7 ms on the GPU.
    python_seconds_per_column=1.25e-6,
    inversion_seconds_per_column=0.6e-6,
    generating_seconds=0.7e-12,
    # This is assumed, as are the rates of cores.
    inversion_flops=250e12,
)

_SGEMM_PER_DGEMM, _CORE_GENERATING_SECONDS = 2, 3e-9

# The memory traffic for each entry of L21 and of U12, beside that of the products.
L_BYTES, U_BYTES = 18, 6
# The steps of GMRES, and how often each passes over the blocks with a reduction and a broadcast for each.
REFINEMENT_STEPS, SWEEPS = 4, 3


def on_cores(dgemm_flops: float, half_depth: float, cores: float) -> MixedRates:
    flops = _SGEMM_PER_DGEMM * dgemm_flops
    return H100._replace(
        flops=flops, half_depth=half_depth, inversion_flops=flops, generating_seconds=_CORE_GENERATING_SECONDS / cores
    )
