"""The kernels of a mixed-precision solve against NumPy, on any device."""

import numpy as np
from lapack_oracle import netlib_system

from linproof.backends.mixed import Entries
from linproof.hpl.problem import NETLIB_SEED
from linproof.hpl.solver import generator


def put(device, host):
    """Copy an array to the device. A matrix becomes a view into a wider one, whose other entries are not numbers."""
    wide = np.pad(host, ((0, 0), (0, 3)), constant_values=np.nan) if host.ndim == 2 else host
    on_device = device.allocate(wide.size + 1).view(wide.dtype)[: wide.size].reshape(wide.shape)
    device.upload(on_device, np.ascontiguousarray(wide))
    return on_device[..., : host.shape[-1]]


def fetch(device, view):
    """Copy a view to the host. `download` takes only contiguous ones."""
    device.synchronize()
    return view if isinstance(view, np.ndarray) else view.get()


def assert_generates_and_multiplies(device, kernels, n=301, rows=slice(3, 80)):
    a, x = netlib_system(n)[rows, :n].copy(), np.random.default_rng(n).uniform(-1, 1, n)
    places, diagonal = np.where(np.arange(len(a)) % 3, np.arange(len(a)) * 3, -1), -np.arange(len(a)) - 0.1
    a[places >= 0, places[places >= 0]] = diagonal[places >= 0]
    states = generator.first_column_states(np.arange(n)[rows], NETLIB_SEED)
    vectors = states, places, diagonal, *generator.column_jumps(np.arange(n), n)
    entries = Entries(*(put(device, each) for each in vectors))
    stored, y, magnitudes = put(device, np.zeros_like(a, "f4")), put(device, diagonal), put(device, diagonal)
    operand = put(device, x)
    kernels.generate(stored, entries)
    assert np.array_equal(fetch(device, stored), a.astype("f4"))
    kernels.multiply_generated(y, magnitudes, entries, operand)
    assert np.allclose(fetch(device, y), a @ x, 0, 1e-12)
    assert np.allclose(fetch(device, magnitudes), np.abs(a).sum(axis=1), 1e-14, 0)
    for add, columns, times in ((True, n, 2), (True, 0, 2), (False, n, 1), (False, 0, 0)):
        kernels.gemv(y, stored[:, :columns], operand[:columns], add=add)
        assert np.allclose(fetch(device, y), times * a @ x, 0, 1e-4)


def assert_rounds_to_nearest(device, kernels):
    a = np.random.default_rng(1).uniform(-1, 1, (70, 131)).astype("f4")
    a[0, :3] = np.nan, 1e-7, 1e9
    source = put(device, a)
    by_rows, by_columns = put(device, np.zeros(a.shape, "f2")), put(device, np.zeros(a.T.shape, "f2"))
    kernels.round(by_rows, source, 8.0)
    kernels.round(by_columns.T, source, 8.0)
    with np.errstate(over="ignore"):
        expected = (8 * a).astype("f2")
    assert np.array_equal(fetch(device, by_rows), expected, equal_nan=True)
    assert np.array_equal(fetch(device, by_columns).T, expected, equal_nan=True)


def assert_inverts(device, kernels, orders, tolerance):
    for order in orders:
        a = (np.random.default_rng(order).uniform(-1, 1, (order, order)) + 2 * order**0.5 * np.eye(order)).astype("f4")
        on_device, scratch = put(device, a), put(device, np.full_like(a, np.nan))
        kernels.invert(on_device, scratch)
        assert np.abs(fetch(device, on_device) @ a.astype(float) - np.eye(order)).max() < tolerance, order
