"""Repeating a matrix product at full speed, and checking every one, on any device.

A run makes three checks:
1. A product of whole numbers, so small that no sum is rounded, must be exact.
2. The first products of random numbers must be right within rounding.
3. Each later product must have the same bits as those.

The first two are Freivalds's test, C x = A (B^T x), in FP64 and without cuBLAS. They find a device that is always
wrong. The third is a digest, which reads C once, and so keeps up with the load.
"""

import hashlib
import math
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from linproof.backends.device import HostArray
from linproof.hardware.precision import Precision

# Random operands are uniform between plus and minus this, which all formats hold.
SPAN = 128
# The host waits for the device once in about this time, and after at most this many products.
_BATCH_SECONDS, LARGEST_BATCH = 0.1, 64


class Format(NamedTuple):
    bytes: int
    # 0 for an integer.
    exponent_bits: int
    significand_bits: int
    # Every device sums whole numbers exactly up to 2 to this power. For FP64 it leaves room for the check's own sums.
    exact_bits: int


FORMATS: dict[Precision, Format] = {
    "fp64": Format(8, 11, 53, 44),
    "fp32": Format(4, 8, 24, 23),
    "tf32": Format(4, 8, 11, 23),
    "fp16": Format(2, 5, 11, 23),
    "bf16": Format(2, 8, 8, 23),
    "fp8": Format(1, 4, 4, 13),
    "int8": Format(1, 0, 6, 30),
}


class Multiplier(Protocol):
    """Two operands of `order` x `depth` on a device, and their product, C = A B^T. With `swapped` it is B A^T."""

    format: Format
    order: int
    depth: int
    # All of the device and its library that may change the bits of a product.
    numerics: str

    def generate(self, operand: int, seed: int, most: int | None) -> None:
        """Fill operand 0 or 1 with whole numbers from -`most` to `most`, or else with any within SPAN."""

    def multiply(self, swapped: bool) -> None:
        """Queue the product."""

    def add_digest(self) -> None:
        """Queue a digest of C, which changes if any one of its words does."""

    def take_digests(self) -> list[int]:
        """Wait for the device, and return the digests since the last call."""

    def residuals(self, swapped: bool, x: HostArray, *, whole: bool) -> HostArray:
        """Return C x - A (B^T x). With `whole`, a row of C that holds a fraction gives NaN."""


class GemmRun(NamedTuple):
    # The time of the checks counts too.
    gflops: float
    digest: str | None
    wrong: str | None


def _exact_limits(multiplier: Multiplier, random: np.random.Generator) -> tuple[int, int]:
    """Return the largest whole numbers of A and B, such that a sum would be rounded only beyond 8 standard deviations.

    The bits are divided between the two at random, so that both inputs of a multiplier get long significands.
    """
    widest = multiplier.format.significand_bits
    bits = min(int(multiplier.format.exact_bits - 2 - math.log2(multiplier.depth) / 2), 2 * widest)
    of_a = int(random.integers(max(bits - widest, 1), min(widest, bits - 1), endpoint=True))
    return 1 << of_a, 1 << (bits - of_a)


def _tolerance(multiplier: Multiplier) -> float:
    """Return the largest residual that rounding may cause. Tensor cores truncate, so it grows with the depth."""
    if not multiplier.format.exponent_bits:
        return 0
    row_norm = SPAN**2 / 3 * math.sqrt(multiplier.depth * multiplier.order)
    return row_norm * min(4 * multiplier.depth / 2.0**multiplier.format.exact_bits, 1)


def _wrong_rows(multiplier: Multiplier, random: np.random.Generator, swapped: bool, *, whole: bool) -> str | None:
    residuals = multiplier.residuals(swapped, random.choice((-1.0, 1.0), multiplier.order), whole=whole)
    count = np.count_nonzero(~(np.abs(residuals) <= (0 if whole else _tolerance(multiplier))))
    return f"{count:,} of {multiplier.order:,} rows" if count else None


def run_gemm(multiplier: Multiplier, seed: int, seconds: float, pause: Callable[[], None] | None = None) -> GemmRun:
    """Multiply the matrices of this seed for about this long. `pause` is called before every second product."""
    random, began = np.random.default_rng(seed), time.perf_counter()

    def outcome(products: int, digest: str | None, wrong: str | None) -> GemmRun:
        flops = products * 2 * multiplier.order**2 * multiplier.depth
        return GemmRun(flops / (time.perf_counter() - began) / 1e9, digest, wrong)

    def generate(*limits: int | None) -> None:
        for operand, most in enumerate(limits):
            multiplier.generate(operand, int(random.integers(1 << 62)), most)

    if pause:
        pause()
    generate(*_exact_limits(multiplier, random))
    multiplier.multiply(False)
    if rows := _wrong_rows(multiplier, random, False, whole=True):
        return outcome(1, None, f"errors in {rows} of an exact product")

    generate(None, None)
    # The operands are swapped each time, so that a product that is not written cannot pass for the last one.
    for swapped in (False, True):
        multiplier.multiply(swapped)
        multiplier.add_digest()
        if rows := _wrong_rows(multiplier, random, swapped, whole=False):
            return outcome(2 + swapped, None, f"errors beyond rounding in {rows} of a product")
    first, products = multiplier.take_digests(), 3
    digest = hashlib.sha256(repr(first).encode()).hexdigest()[:16]

    pairs = 1
    while products == 3 or time.perf_counter() < began + seconds:
        if pause:
            pause()
        start = time.perf_counter()
        for swapped in (False, True) * pairs:
            multiplier.multiply(swapped)
            multiplier.add_digest()
        for expected, found in zip(first * pairs, multiplier.take_digests(), strict=True):
            products += 1
            if found != expected:
                return outcome(products, None, f"different bits for the same matrices, in product {products:,}")
        if not pause:
            pairs = min(math.ceil(pairs * _BATCH_SECONDS / (time.perf_counter() - start)), LARGEST_BATCH // 2)
    return outcome(products, digest, None)
