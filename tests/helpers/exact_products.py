"""The emulated product against exact arithmetic, on any device."""

import math
from fractions import Fraction

import numpy as np

from linproof.backends.device import MODULI
from linproof.hpl.solver.emulation import Emulation
from linproof.hpl.solver.workspace import tiling


def emulated(device, c, a, b, moduli=14, kernels=None, tiles=None):
    """Return C - A B. By default the tiles are so small that every kind of border is crossed."""
    tiles = tiles or tiling(moduli, *c.shape, a.shape[1])._replace(tile_rows=16, tile_columns=16, strip_columns=32)
    scratch, views = device.allocate(sum(tiles.sizes)), []
    device.kernels.fill(scratch, math.nan)
    for host in (c, a.T, b):
        views.append(device.allocate(host.size))
        device.upload(views[-1], host.flatten())
    on_device = views[0].reshape(c.shape), views[1].reshape(a.T.shape).T, views[2].reshape(b.shape)
    Emulation(device, tiles, scratch).gemm(kernels or device.kernels.integers, *on_device)
    return device.download(views[0]).reshape(c.shape)


def operands(seed, rows=19, columns=37, depth=21):
    """Return A and B, with lines of zeros, lines with one entry, and lines of very different sizes."""
    chance = np.random.default_rng(seed)
    a, b = chance.uniform(-1, 1, (rows, depth)), chance.uniform(-1, 1, (columns, depth))
    for lines in (a, b):
        lines[0], lines[1, 1:], lines[2] = 0, 0, np.abs(lines[2]).max()
        lines[3] *= 10.0 ** chance.integers(-30, 1, depth)
        lines[4:] *= 10.0 ** chance.integers(-140, 140, (len(lines) - 4, 1))
    return a, b.T


def assert_near_exact(got, a, b, moduli):
    """Rounding moves each entry by half a unit, and a line's norm is at least sqrt(M/2) / 2^(1/4) units."""
    unit = math.sqrt(a.shape[1] * 2.85 / math.prod(MODULI[:moduli])) + 2.0**-51
    rows, columns = ([(list(map(Fraction, line)), Fraction(math.hypot(*line))) for line in each] for each in (a, b.T))
    for (row, row_norm), results in zip(rows, got, strict=True):
        for (column, column_norm), result in zip(columns, results, strict=True):
            exact = sum(x * y for x, y in zip(row, column, strict=True))
            assert abs(Fraction(result) + exact) <= Fraction(unit) * row_norm * column_norm


def assert_products_are_right(device, kernels=None):
    for moduli in (8, 12, 14, 16):
        a, b = operands(moduli)
        assert_near_exact(emulated(device, np.zeros((19, 37)), a, b, moduli, kernels), a, b, moduli)

    # These are the ends of the range, whose squares overflow and underflow, and a product right at the bound.
    a, b = np.full((2, 9000), 1e-310), np.full((9000, 2), -1e300)
    a[1], b[:, 1] = 3e-305, 1e305
    assert_near_exact(emulated(device, np.zeros((2, 2)), a, b, 16, kernels), a, b, 16)

    a, b = operands(0)
    c = np.random.default_rng(1).random((19, 37))
    clean = emulated(device, c, a, b, 14, kernels)
    assert np.array_equal(clean[0], c[0]) and np.array_equal(clean[:, 0], c[:, 0])
    a[5, 2], a[17, 20], b[3, 33] = np.nan, -np.inf, np.inf
    clean[5], clean[17], clean[:, 33] = np.nan, np.nan, np.nan
    assert np.array_equal(emulated(device, c, a, b, 14, kernels), clean, equal_nan=True)
