"""The memory of one solve. The planner adds these sizes up, and the solver allocates exactly them."""

from typing import NamedTuple

from linproof.backends.memory import ALIGNMENT, WORD
from linproof.hpl.problem import Problem
from linproof.hpl.solver.matrix import Axis, aligned, padded_stride

# When P > 1, one rank gathers and factors this many columns of a panel at a time.
STRIP = 256
# The trailing update is cut into this many parts, so that one part hides the row exchange of the next.
CHUNKS = 4
# The work queues. Three stream the host's columns, so that one tile arrives while one is updated and one leaves.
FOREGROUND, BACKGROUND, STREAMING = 0, 1, (2, 3, 4)
# A deeper emulated product would overflow its sums, so it is split.
EMULATED_DEPTH = 8192


def chunk_width(problem: Problem, local_columns: int) -> int:
    """Return the columns in one chunk of the update. It has whole blocks, so that no panel lies in two chunks."""
    return max(local_columns // (CHUNKS * problem.nb) + 1, 2) * problem.nb


class LocalPart(NamedTuple):
    """One rank's part of [A | b]. The first `host_columns` of it lie in host memory."""

    rows: int
    columns: int
    host_columns: int


def local_part(problem: Problem, row: int, column: int) -> LocalPart:
    rows, columns = Axis(problem.nb, problem.p, row), Axis(problem.nb, problem.q, column)
    on_host = columns.before(problem.host_blocks * problem.nb)
    return LocalPart(rows.before(problem.n), columns.before(problem.n + 1), on_host)


class Tiling(NamedTuple):
    """The tiles of an emulated product. B's residues are kept for a strip; A's and the products, for one tile."""

    moduli: int
    depth: int
    tile_rows: int
    tile_columns: int
    strip_columns: int
    total_rows: int

    @property
    def sizes(self) -> tuple[int, ...]:
        """The words for the weights, the exponents and residues of A and B, the products, and their sums."""
        residues = (self.moduli * lines * self.depth // WORD for lines in (self.tile_rows, self.strip_columns))
        tile = self.tile_rows * self.tile_columns
        products = self.moduli * tile // WORD, tile // 2
        return tuple(map(aligned, (2 * self.moduli, self.total_rows, self.strip_columns, *residues, *products)))


def tiling(moduli: int, rows: int, columns: int, depth: int) -> Tiling:
    """Return the tiling for products up to this size."""
    rows, columns, depth = (aligned(max(length, 1)) for length in (rows, columns, min(depth, EMULATED_DEPTH)))
    side = min(4 * depth, 4096)
    return Tiling(moduli, depth, min(2 * side, rows), min(side, columns), min(4 * side, columns), rows)


class QueueLayout(NamedTuple):
    """The scratch of one work queue."""

    # The rows and words of the tile through which the host's columns pass.
    staged_rows: int
    staging: int
    tiling: Tiling | None

    @property
    def words(self) -> int:
        return self.staging + (sum(self.tiling.sizes) if self.tiling else 0)


def queue_layouts(problem: Problem, part: LocalPart) -> list[QueueLayout]:
    """Size each queue's scratch. The background updates all the device's columns; the others, one block column."""

    def layout(queue: int) -> QueueLayout:
        staged = max(min(part.rows, 16 * problem.nb, 8192), 1) if part.host_columns and queue != BACKGROUND else 0
        rows = staged if queue in STREAMING else part.rows
        columns = part.columns if queue == BACKGROUND else problem.width + 1
        options = problem.options
        emulated = tiling(options.moduli, rows, columns, problem.width) if options.is_emulated else None
        return QueueLayout(staged, staged * padded_stride(problem.width), emulated)

    return [layout(queue) for queue in (FOREGROUND, BACKGROUND, *(STREAMING if part.host_columns else ()))]


def _panel_words(problem: Problem, part: LocalPart) -> int:
    width = problem.width
    return aligned(width) + (padded_stride(min(problem.n, width + part.rows)) + ALIGNMENT) * width


class Buffers(NamedTuple):
    """The size in words of every buffer on one rank's device."""

    matrix: int
    even_panel: int
    odd_panel: int
    u: int
    moves: int
    packed: int
    displaced: int
    strip: int
    send_buffer: int
    x: int
    partial_sums: int
    vectors: int
    queues: int


def buffers(problem: Problem, row: int, column: int) -> Buffers:
    """Return the buffer sizes of the rank in this process row and column."""
    n, width = problem.n, problem.width
    rows, columns, host_columns = part = local_part(problem, row, column)
    shared = problem.p > 1
    in_transit = width * max(width, min(columns, chunk_width(problem, columns))) if shared else 0
    strip = aligned(n + ALIGNMENT) * min(STRIP, width) if shared else 0
    sizes = Buffers(
        matrix=rows * padded_stride(columns - host_columns),
        even_panel=_panel_words(problem, part),
        odd_panel=_panel_words(problem, part),
        u=width * padded_stride(columns),
        moves=6 * width,
        packed=in_transit,
        displaced=in_transit,
        strip=strip,
        send_buffer=strip,
        x=columns,
        partial_sums=problem.q * (width + 1),
        vectors=2 * (rows + columns),
        queues=sum(queue.words for queue in queue_layouts(problem, part)),
    )
    return Buffers(*map(aligned, sizes))


class HostBuffers(NamedTuple):
    """The sizes in words of a hybrid run's host buffers: the host's columns, and the CPU's copies of L and U."""

    matrix: int = 0
    even_panel: int = 0
    odd_panel: int = 0
    u: int = 0


def host_buffers(problem: Problem, row: int, column: int) -> HostBuffers:
    part = local_part(problem, row, column)
    if not part.host_columns:
        return HostBuffers()
    stride, panel = padded_stride(part.host_columns), aligned(_panel_words(problem, part))
    return HostBuffers(part.rows * stride, *((panel, panel, problem.width * stride) if problem.cpu_share else ()))


def workspace_bytes(problem: Problem, row: int = 0, column: int = 0) -> int:
    """Return all the device memory that one rank needs, including its part of the matrix."""
    return WORD * sum(buffers(problem, row, column))


def fullest_rank_bytes(problem: Problem) -> int:
    # A process column needs more than the one before it only where the host's blocks end, or next to the block of b.
    blocks = (0, problem.host_blocks, problem.n // problem.nb, problem.n // problem.nb + 1)
    return max(workspace_bytes(problem, 0, column) for column in {block % problem.q for block in blocks})


def fullest_host_bytes(problem: Problem) -> int:
    return WORD * sum(host_buffers(problem, 0, 0))
