"""The factorization of a panel, with exact partial pivoting unless the solve is a mixed one."""

from linproof.backends.comm.base import ColumnWork
from linproof.backends.device import Array
from linproof.hpl.solver.block_lu import factor_without_pivoting
from linproof.hpl.solver.matrix import carve, column_major
from linproof.hpl.solver.panel import Panel
from linproof.hpl.solver.swaps import swap_strip
from linproof.hpl.solver.system import System
from linproof.hpl.solver.workspace import PANEL, strip_width


def factor_panel(system: System, panel: Panel) -> None:
    """Factor P [A11; A21] = [L11; L21] U11 from the matrix into the panel's buffer. U11 goes back to the matrix.

    Communication: none if P = 1, and otherwise that of each strip.
    """
    if system.mixed:
        factor_without_pivoting(system, panel)
        return
    kernels = system.kernels
    columns = system.columns.local(panel.first, panel.stop)
    in_matrix = system.a[panel.active, columns]
    if system.a.is_on_host(columns):
        for rows, tile in system.queues[PANEL].staged(kernels, in_matrix):
            kernels.copy(panel.local[rows], tile)
    else:
        kernels.copy(panel.local, in_matrix)
    if system.problem.p == 1:
        kernels.getrf(panel.local, panel.pivots, panel.first, system.queues[PANEL].inner_gemm(kernels))
    else:
        _factor_columns(system, panel, 0, panel.width)
    if panel.is_root:
        kernels.copy(in_matrix[: panel.width], panel.top)


def _factor_columns(system: System, panel: Panel, left: int, right: int) -> None:
    """Factor the panel's columns [left, right) by halves. Their swaps apply to all its columns."""
    strip = strip_width(system.problem)
    if right - left <= strip:
        factor_strip = _factor_in_place if system.problem.distributed_panel else _factor_on_root
        factor_strip(system, panel, left, right)
        return
    middle = left + -(-(right - left) // (2 * strip)) * strip
    _factor_columns(system, panel, left, middle)
    u12, rest = panel.top[left:middle, middle:right], panel.local_from(middle)
    gemm = system.queues[PANEL].inner_gemm(system.kernels)
    system.kernels.trsm(panel.top[left:middle, left:middle], u12, gemm)  # U12 = L11^-1 A12
    (gemm or system.kernels.gemm)(rest[:, middle:right], rest[:, left:middle], u12)  # A22 -= L21 U12
    _factor_columns(system, panel, middle, right)


def _factor_in_place(system: System, panel: Panel, left: int, right: int) -> None:
    """Factor a strip with each rank on its own rows.

    Communication in the process column: an allgather of one candidate row for each column, and `swap_strip`.
    """
    grid, rows, first, n = system.grid, system.rows, panel.first + left, system.problem.n
    assert grid.pivot_comm
    # The root has most rows, unless the part of its block that is done gives the next process row more.
    shares = (rows.seen_by(process % rows.procs).local(first, n) for process in (panel.root, panel.root + 1))
    columns = system.a.shape[1] - system.columns.before(panel.stop) if system.problem.look_ahead else 0
    work = ColumnWork(max(share.stop - share.start for share in shares), columns)
    strip, numbers = panel.local_from(left)[:, left:right], system.row_numbers[rows.me][rows.before(first) :]
    if grid.panel_channel:
        # The kernel holds the GPU while it waits. So it must not start while another rank still needs work from here.
        grid.panel_channel[1].barrier()
    grid.pivot_comm.getrf(strip, numbers, panel.pivots[left:right], first, work)
    swap_strip(system, panel, left, right)


def _factor_on_root(system: System, panel: Panel, left: int, right: int) -> None:
    """Gather a strip and factor it on one rank, for devices on which a message for each column would be too slow.

    Communication in the process column: a gather and a scatter of the strip, bcasts of its diagonal block and of its
    pivots, and `swap_strip`.
    """
    kernels, comm, n = system.kernels, system.panel_comm, system.problem.n
    width, first, me = right - left, panel.first + left, system.rows.me
    numbers = [each[system.rows.seen_by(process).before(first) :] for process, each in system.row_numbers.items()]
    buffers = carve(system.memory["strip_parts"], [width * len(each) for each in numbers])
    pivots, diagonal = panel.pivots[left:right], system.memory["diagonal"][: width * width]
    own = panel.local_from(left)[:, left:right]

    if panel.is_root:
        # In the order of the global rows, ties go to the same row as in LAPACK.
        strip = column_major(system.memory["gathered_strip"], n, width)
        others = [(process, buffer) for process, buffer in enumerate(buffers) if process != me]
        comm.exchange([], others)
        kernels.scatter_rows(strip, numbers[me], own)
        for process, buffer in others:
            kernels.scatter_rows(strip, numbers[process], _as_matrix(buffer, width))
        kernels.getrf(strip[first:], pivots, first)
        for process, buffer in others:
            kernels.gather_rows(_as_matrix(buffer, width), strip, numbers[process])
        kernels.copy(_as_matrix(diagonal, width), strip[first : first + width])
        comm.exchange(others, [])
    else:
        kernels.copy(_as_matrix(buffers[me], width), own)
        comm.exchange([(panel.root, buffers[me])], [])
        comm.exchange([], [(panel.root, buffers[me])])
    comm.bcast(diagonal, panel.root)
    comm.bcast(pivots, panel.root)

    # Swap whole rows of the panel. Then overwrite the strip with the result of getrf, which is swapped already.
    swap_strip(system, panel, left, right)
    if panel.is_root:
        kernels.gather_rows(own, strip, numbers[me])
    else:
        kernels.copy(own, _as_matrix(buffers[me], width))
        kernels.copy(panel.top[left:right, left:right], _as_matrix(diagonal, width))


def _as_matrix(buffer: Array, width: int) -> Array:
    return buffer.reshape(width, len(buffer) // width).T
