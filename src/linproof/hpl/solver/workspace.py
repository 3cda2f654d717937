"""The memory of one solve. The planner adds these sizes up, and the solver allocates exactly them."""

from typing import NamedTuple

from linproof.backends.memory import ALIGNMENT, WORD
from linproof.hpl.problem import Problem
from linproof.hpl.solver.cyclic import Axis

# Columns of a panel that one rank gathers and factors at a time when P > 1.
STRIP = 256
# The trailing update is cut into this many parts, so that one part hides the row exchange of the next.
CHUNKS = 4
# A lane is a queue of work. With three for the host's columns, one tile comes in while one is updated and one leaves.
FOREGROUND, BACKGROUND, STREAMING = 0, 1, (2, 3, 4)
# A deeper emulated product would overflow its sums, and is cut.
EMULATED_DEPTH = 8192


def aligned(words: int) -> int:
    return -(-words // ALIGNMENT) * ALIGNMENT


def leading_dimension(length: int) -> int:
    """A stride that is aligned, but no multiple of 4 KiB, which would pile a column into one cache set."""
    stride = aligned(max(length, 1))
    return stride + ALIGNMENT if stride % 512 == 0 else stride


def chunk_width(problem: Problem, local_columns: int) -> int:
    """Whole blocks, so that no panel straddles two chunks."""
    return max(local_columns // (CHUNKS * problem.nb) + 1, 2) * problem.nb


class Share(NamedTuple):
    """One rank's part of [A | b]. The first `host_columns` of it lie in host memory."""

    rows: int
    columns: int
    host_columns: int


def share_of(problem: Problem, row: int, column: int) -> Share:
    rows, columns = Axis(problem.nb, problem.p, row), Axis(problem.nb, problem.q, column)
    return Share(
        rows.before(problem.n), columns.before(problem.n + 1), columns.before(problem.host_blocks * problem.nb)
    )


class Tiling(NamedTuple):
    """Of an emulated product. B's residues are kept for a strip, and A's and the products for one tile."""

    moduli: int
    depth: int
    tile_rows: int
    tile_columns: int
    strip_columns: int
    # Of the whole product.
    rows: int

    @property
    def sizes(self) -> tuple[int, ...]:
        """In words: the weights, then the exponents and the residues of A and of B, the products, and their sums."""
        residues = (self.moduli * lines * self.depth // WORD for lines in (self.tile_rows, self.strip_columns))
        tile = self.tile_rows * self.tile_columns
        products = self.moduli * tile // WORD, tile // 2
        return tuple(map(aligned, (2 * self.moduli, self.rows, self.strip_columns, *residues, *products)))


def tiling(moduli: int, rows: int, columns: int, depth: int) -> Tiling:
    """For products up to this size."""
    rows, columns, depth = (aligned(max(length, 1)) for length in (rows, columns, min(depth, EMULATED_DEPTH)))
    side = min(4 * depth, 4096)
    return Tiling(moduli, depth, min(2 * side, rows), min(side, columns), min(4 * side, columns), rows)


class LaneLayout(NamedTuple):
    # Of the tile through which a block of the host's columns passes.
    staged_rows: int
    staging: int
    tiling: Tiling | None

    @property
    def words(self) -> int:
        return self.staging + (sum(self.tiling.sizes) if self.tiling else 0)


def lane_layouts(problem: Problem, share: Share) -> list[LaneLayout]:
    """The background takes the device's columns. The others take one block column at a time."""

    def layout(lane: int) -> LaneLayout:
        staged = max(min(share.rows, 16 * problem.nb, 8192), 1) if share.host_columns and lane != BACKGROUND else 0
        rows = staged if lane in STREAMING else share.rows
        columns = share.columns if lane == BACKGROUND else problem.width + 1
        options = problem.options
        emulated = tiling(options.moduli, rows, columns, problem.width) if options.is_emulated else None
        return LaneLayout(staged, staged * leading_dimension(problem.width), emulated)

    return [layout(lane) for lane in (FOREGROUND, BACKGROUND, *(STREAMING if share.host_columns else ()))]


def _panel_words(problem: Problem, share: Share) -> int:
    width = problem.width
    return aligned(width) + (leading_dimension(min(problem.n, width + share.rows)) + ALIGNMENT) * width


class Buffers(NamedTuple):
    """Sizes in words of every buffer on one rank's device."""

    matrix: int
    even_panel: int
    odd_panel: int
    u: int
    moves: int
    packed: int
    displaced: int
    strip: int
    strip_mail: int
    x: int
    partial_sums: int
    vectors: int
    lanes: int


def buffers(problem: Problem, row: int, column: int) -> Buffers:
    """What the rank in this process row and column allocates."""
    n, width = problem.n, problem.width
    rows, columns, host_columns = share = share_of(problem, row, column)
    shared = problem.p > 1
    in_transit = width * max(width, min(columns, chunk_width(problem, columns))) if shared else 0
    strip = aligned(n + ALIGNMENT) * min(STRIP, width) if shared else 0
    sizes = Buffers(
        matrix=rows * leading_dimension(columns - host_columns),
        even_panel=_panel_words(problem, share),
        odd_panel=_panel_words(problem, share),
        u=width * leading_dimension(columns),
        moves=6 * width,
        packed=in_transit,
        displaced=in_transit,
        strip=strip,
        strip_mail=strip,
        x=columns,
        partial_sums=problem.q * (width + 1),
        vectors=2 * (rows + columns),
        lanes=sum(lane.words for lane in lane_layouts(problem, share)),
    )
    return Buffers(*map(aligned, sizes))


class HostBuffers(NamedTuple):
    """In a hybrid run: the host's columns, and the CPU's copies of what it updates them with."""

    matrix: int = 0
    even_panel: int = 0
    odd_panel: int = 0
    u: int = 0


def host_buffers(problem: Problem, row: int, column: int) -> HostBuffers:
    share = share_of(problem, row, column)
    if not share.host_columns:
        return HostBuffers()
    stride, panel = leading_dimension(share.host_columns), aligned(_panel_words(problem, share))
    return HostBuffers(share.rows * stride, *((panel, panel, problem.width * stride) if problem.cpu_share else ()))


def workspace_bytes(problem: Problem, row: int = 0, column: int = 0) -> int:
    """All the device memory of one rank, its part of the matrix included."""
    return WORD * sum(buffers(problem, row, column))


def fullest_rank_bytes(problem: Problem) -> int:
    # A process column differs from the one before it only where the host's blocks end, and about the block of b.
    blocks = (0, problem.host_blocks, problem.n // problem.nb, problem.n // problem.nb + 1)
    return max(workspace_bytes(problem, 0, column) for column in {block % problem.q for block in blocks})


def fullest_host_bytes(problem: Problem) -> int:
    return WORD * sum(host_buffers(problem, 0, 0))
