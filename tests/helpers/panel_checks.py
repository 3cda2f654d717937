"""A device's panel and triangular solve against LAPACK."""

import numpy as np
import scipy.linalg

from linproof.hpl.solver.matrix import column_major, row_major


def on_device(device, host, layout):
    """Put the matrix in device memory that is otherwise full of NaNs. Return it, and a function that reads it back."""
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


def factored(device, getrf, host):
    a, read = on_device(device, host, column_major)
    pivots = device.allocate(host.shape[1]).view(np.int64)
    getrf(a, pivots, 7)
    return read(), device.download(pivots) - 7


def assert_factors_as_lapack_does(device, getrf, rows, columns):
    host = np.random.default_rng(rows).uniform(-1, 1, (rows, columns))
    # Make a tie for the pivot. The first row must win it.
    host[rows // 2, 0], host[-1, 0] = -2, 2
    (got, pivots), (expected, their_pivots) = factored(device, getrf, host), scipy.linalg.lu_factor(host)
    assert pivots.tolist() == their_pivots.tolist(), (rows, columns)
    assert np.abs(got - expected).max() < 1e-11 * np.abs(expected).max(), (rows, columns)


def assert_pivots_stay_in_range_among_nans(device, getrf):
    for value in (np.nan, 0.0):
        _, pivots = factored(device, getrf, np.full((300, 5), value))
        assert all(j <= pivot < 300 for j, pivot in enumerate(pivots))


def assert_solves_as_lapack_does(device, trsm, rows, columns):
    chance = np.random.default_rng(rows)
    factors, host = scipy.linalg.lu_factor(chance.uniform(-1, 1, (rows, rows)))[0], chance.random((rows, columns))
    expected = scipy.linalg.solve_triangular(factors, host, lower=True, unit_diagonal=True)
    factors[np.triu_indices(rows)] = np.nan
    for layout in (row_major, column_major):
        (lower, _), (b, read) = on_device(device, factors, column_major), on_device(device, host, layout)
        trsm(lower, b)
        assert np.abs(read() - expected).max() < 1e-12 * np.abs(expected).max(), (rows, columns)
