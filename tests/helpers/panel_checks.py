"""A device's panel and triangular solve against LAPACK."""

import numpy as np
import scipy.linalg

from linproof.hpl.solver.matrix import column_major, row_major


def on_device(device, host, layout):
    """The matrix, in memory that is otherwise full of NaNs, and a way to read it back."""
    image = np.full((host.shape[0] + 32) * (host.shape[1] + 32), np.nan)
    layout(image, *host.shape)[:] = host
    memory = device.allocate(len(image))
    device.upload(memory, image)

    def read():
        after = device.download(memory).copy()
        got = layout(after, *host.shape).copy()
        layout(after, *host.shape)[:] = np.nan
        assert np.isnan(after).all()
        return got

    return layout(memory, *host.shape), read


def factored(device, factor, host):
    a, read = on_device(device, host, column_major)
    pivots = device.allocate(host.shape[1]).view(np.int64)
    factor(a, pivots, 7)
    return read(), device.download(pivots) - 7


def assert_factors_as_lapack_does(device, factor, rows, columns):
    host = np.random.default_rng(rows).uniform(-1, 1, (rows, columns))
    # A tie, which goes to the first.
    host[rows // 2, 0], host[-1, 0] = -2, 2
    (got, pivots), (expected, their_pivots) = factored(device, factor, host), scipy.linalg.lu_factor(host)
    assert pivots.tolist() == their_pivots.tolist(), (rows, columns)
    assert np.abs(got - expected).max() < 1e-11 * np.abs(expected).max(), (rows, columns)


def assert_pivots_stay_in_range_among_nans(device, factor):
    for value in (np.nan, 0.0):
        _, pivots = factored(device, factor, np.full((300, 5), value))
        assert all(j <= pivot < 300 for j, pivot in enumerate(pivots))


def assert_solves_as_lapack_does(device, solve, rows, columns):
    chance = np.random.default_rng(rows)
    factors, host = scipy.linalg.lu_factor(chance.uniform(-1, 1, (rows, rows)))[0], chance.random((rows, columns))
    expected = scipy.linalg.solve_triangular(factors, host, lower=True, unit_diagonal=True)
    factors[np.triu_indices(rows)] = np.nan
    for layout in (row_major, column_major):
        (lower, _), (b, read) = on_device(device, factors, column_major), on_device(device, host, layout)
        solve(lower, b)
        assert np.abs(read() - expected).max() < 1e-12 * np.abs(expected).max(), (rows, columns)
