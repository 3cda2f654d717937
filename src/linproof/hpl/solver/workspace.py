"""The memory of one solve. The planner adds these sizes up, and the solver allocates exactly them."""

from typing import NamedTuple

from linproof.backends.comm.base import tree_distances
from linproof.backends.memory import ALIGNMENT, STRIP, WORD
from linproof.hpl.problem import Problem
from linproof.hpl.solver.matrix import Axis, aligned, padded_stride

# Without a distributed panel, one rank gathers and factors this many columns at a time.
GATHERED_STRIP = 256
# The trailing update is cut into this many parts, so that one part hides the row exchange of the next.
CHUNKS = 4
# The work queues. The foreground swaps rows. Three stream the host's columns, so that one tile arrives while one is
# updated and one leaves.
FOREGROUND, PANEL, BROADCAST, BACKGROUND, STREAMING = 0, 1, 2, 3, (4, 5, 6)
# Their priorities. All come before the background, so that no other rank and no link waits for a free GPU.
PRIORITIES = 1, 2, 2, 0, 1, 1, 1
# A deeper emulated product would overflow its sums, so it is split.
EMULATED_DEPTH = 8192
# Within a panel or a triangular solve, a product is emulated if all its sides are this long. By the cost model, an
# H100 is faster in FP64 for a smaller one.
LEAST_EMULATED = 2048


def chunk_width(problem: Problem, local_columns: int) -> int:
    """Return the columns in one chunk of the update. It has whole blocks, so that no panel lies in two chunks."""
    return max(local_columns // (CHUNKS * problem.nb) + 1, 2) * problem.nb


def strip_width(problem: Problem) -> int:
    return STRIP if problem.distributed_panel else GATHERED_STRIP


def slice_width(problem: Problem, columns: int) -> int:
    """Return how many of these columns of U12 one rank of the process column solves."""
    return aligned(-(-columns // problem.p))


class LocalPart(NamedTuple):
    """One rank's part of [A | b]. The first `host_columns` of it lie in host memory."""

    rows: int
    columns: int
    host_columns: int


def local_part(problem: Problem, row: int, column: int) -> LocalPart:
    rows, columns = Axis(problem.nb, problem.p, row), Axis(problem.nb, problem.q, column)
    on_host = columns.before(problem.host_blocks * problem.nb)
    return LocalPart(rows.before(problem.n), columns.before(problem.stored_columns), on_host)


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
    return Tiling(moduli, depth, min(2 * side, rows), min(side, columns), min(6 * side, columns), rows)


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
        if queue in (FOREGROUND, BROADCAST):
            return QueueLayout(0, 0, None)
        staged = max(min(part.rows, 16 * problem.nb, 8192), 1) if part.host_columns and queue != BACKGROUND else 0
        rows = staged if queue in STREAMING else part.rows
        columns = part.columns if queue == BACKGROUND else problem.width + 1
        options = problem.options
        emulated = (
            tiling(options.moduli, max(rows, problem.width), columns, problem.width) if options.is_emulated else None
        )
        return QueueLayout(staged, staged * padded_stride(problem.width), emulated)

    return [
        layout(queue) for queue in (FOREGROUND, PANEL, BROADCAST, BACKGROUND, *(STREAMING if part.host_columns else ()))
    ]


def operand_words(problem: Problem) -> int:
    """Return the words of one row of L21 or one column of U12, as a mixed solve sends and multiplies them."""
    return padded_stride(problem.width, problem.operand_bytes)


def _panel_words(problem: Problem, part: LocalPart) -> int:
    width = problem.width
    return aligned(width) + (padded_stride(min(problem.n, width + part.rows)) + ALIGNMENT) * width


class SharedBuffers(NamedTuple):
    """The size in words of each buffer that messages use. All ranks have the same, so a place is the same on all."""

    even_panel: int
    odd_panel: int
    x: int
    partial_sums: int
    # The diagonal block of a gathered strip, or the rounded inverse of a mixed solve's.
    diagonal: int
    # U12 of a mixed solve. It is column-major, so that a chunk of its columns is one message.
    rounded_u: int = 0
    # A row exchange packs rows, receives pivot rows, and sends or receives the rows that they displace.
    packed: int = 0
    arrived: int = 0
    displaced: int = 0
    # The same for the exchanges within a panel, which run at the same time.
    strip_arrived: int = 0
    strip_displaced: int = 0
    # Each rank's rows of a gathered strip.
    strip_parts: int = 0


def shared_buffers(problem: Problem) -> SharedBuffers:
    width, part = problem.width, local_part(problem, 0, 0)
    partial_sums = (len(tree_distances(problem.q)) + 1) * width
    if problem.options.is_mixed:
        panel, diagonal, u = (lines * operand_words(problem) for lines in (part.rows, width, part.columns))
        return SharedBuffers(*map(aligned, (panel, panel, part.columns, partial_sums, diagonal, u)))
    exchanged = width if problem.p > 1 else 0
    columns = slice_width(problem, min(part.columns, chunk_width(problem, part.columns)))
    strip = min(exchanged, strip_width(problem))
    gathered = 0 if problem.distributed_panel else strip
    sizes = SharedBuffers(
        even_panel=_panel_words(problem, part),
        odd_panel=_panel_words(problem, part),
        packed=exchanged * columns * problem.p,
        arrived=exchanged * columns,
        displaced=exchanged * columns * problem.p,
        strip_arrived=strip * width,
        strip_displaced=strip * width,
        strip_parts=gathered * problem.n,
        diagonal=gathered * gathered,
        x=part.columns,
        partial_sums=partial_sums,
    )
    return SharedBuffers(*map(aligned, sizes))


class OwnBuffers(NamedTuple):
    """The size in words of the other buffers on one rank's device."""

    matrix: int
    signs: int
    vectors: int
    queues: int
    u: int = 0
    moves: int = 0
    strip_moves: int = 0
    row_numbers: int = 0
    gathered_strip: int = 0
    # The scratch with which a mixed solve inverts a diagonal block.
    inversion: int = 0


def own_buffers(problem: Problem, row: int, column: int) -> OwnBuffers:
    """Return the buffer sizes of the rank in this process row and column."""
    rows, columns, host_columns = part = local_part(problem, row, column)
    sizes = OwnBuffers(
        matrix=rows * padded_stride(columns - host_columns, problem.entry_bytes),
        signs=2 * (len(tree_distances(problem.q)) + 1),
        vectors=(5 if problem.options.is_mixed else 2) * (rows + columns),
        queues=sum(queue.words for queue in queue_layouts(problem, part)),
    )
    if problem.options.is_mixed:
        sizes = sizes._replace(inversion=problem.width * padded_stride(problem.width, problem.entry_bytes))
    else:
        gathers = problem.p > 1 and not problem.distributed_panel
        sizes = sizes._replace(
            u=problem.width * padded_stride(columns),
            moves=6 * problem.width,
            strip_moves=6 * min(problem.width, strip_width(problem)),
            row_numbers=problem.n if gathers else rows,
            gathered_strip=padded_stride(problem.n) * min(GATHERED_STRIP, problem.width) if gathers else 0,
        )
    return OwnBuffers(*map(aligned, sizes))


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
    return WORD * (sum(shared_buffers(problem)) + sum(own_buffers(problem, row, column)))


def fullest_rank_bytes(problem: Problem) -> int:
    # A process column needs more than the one before it only where the host's blocks end, or next to the block of b.
    blocks = (0, problem.host_blocks, problem.n // problem.nb, problem.n // problem.nb + 1)
    return max(workspace_bytes(problem, 0, column) for column in {block % problem.q for block in blocks})


def fullest_host_bytes(problem: Problem) -> int:
    return WORD * sum(host_buffers(problem, 0, 0))
