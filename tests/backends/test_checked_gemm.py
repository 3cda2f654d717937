"""The checks of the gemm workload, on products that go wrong on purpose."""

import random

import numpy as np
import pytest

from linproof.backends.checked_gemm import run_gemm
from linproof.backends.cpu import gemm

each_precision = pytest.mark.parametrize("precision", ["fp64", "fp32"])


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(gemm, "_LARGEST_ORDER", 32)
    monkeypatch.setattr(gemm, "_DEPTH", 256)


def faulty(precision, change):
    """Return a multiplier that calls `change` with each product and its number."""

    class Faulty(gemm.CpuMultiplier):
        products = 0

        def multiply(self, swapped):
            super().multiply(swapped)
            self.products += 1
            change(self.product, self.products)

    return Faulty(precision)


def flipping(bit, row, column, numbers):
    def change(product, number):
        product.view(f"u{product.itemsize}")[row, column] ^= (number in numbers) << bit

    return change


@each_precision
def test_a_seed_gives_the_same_bits_however_long_it_runs_and_another_seed_does_not(precision):
    short, long, other = (run_gemm(gemm.CpuMultiplier(precision), *each) for each in ((7, 0), (7, 0.02), (8, 0)))
    assert (short.wrong, long.wrong, other.wrong) == (None, None, None)
    assert short.digest == long.digest != other.digest


@each_precision
@pytest.mark.parametrize("numbers", [[1], [2], [3], [4], [5], range(10**9)], ids=str)
def test_any_flipped_bit_of_any_product_is_caught_and_so_is_one_that_is_always_flipped(precision, numbers):
    chance = random.Random(1)
    for bit in range(int(precision[2:])):
        change = flipping(bit, chance.randrange(32), chance.randrange(32), numbers)
        assert run_gemm(faulty(precision, change), bit, 0).wrong, bit


@each_precision
def test_a_device_that_is_always_wrong_only_on_fractions_is_caught(precision):
    def change(product, number):
        product[3] *= 1 if np.array_equal(product, np.rint(product)) else 1.5

    assert "beyond rounding in 1 of 32 rows" in run_gemm(faulty(precision, change), 1, 0).wrong


def test_a_product_that_is_not_written_is_caught():
    class Lazy(gemm.CpuMultiplier):
        products = 0

        def multiply(self, swapped):
            self.products += 1
            if self.products != 5:
                super().multiply(swapped)

    assert run_gemm(Lazy("fp32"), 1, 0).wrong == "different bits for the same matrices, in product 5"
