"""The flags of NVIDIA's HPL-MxP: those that have no effect here, and those that ask for a given run."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from linproof.core.finding import Finding

if TYPE_CHECKING:
    from linproof.hpl.options import RunOptions

# Each group of flags that have no effect, under the reason.
_IGNORED = {
    "linproof chooses its own schedule and kernels.": (
        "--u-panel-chunk-nbs",
        "--prioritize-trsm",
        "--prioritize-factorization",
        "--use-separate-stream-for-gemm",
        "--preset-gemm-kernel",
        "--fp4-scaling-factor-a",
    ),
    "No FP64 copy of the matrix is stored.": (
        "--fill-device",
        "--fill-device-buffer-size",
        "--Anq-device",
        "--cuda-host-register-step",
        "--call-dgemv-with-multiple-threads",
    ),
    "Panels take the fastest route that passes a test, or that of --transport.": (
        "--use-mpi-panel-broadcast",
        "--mpi-use-mpi",
        "--use-host-mpi",
        "--mpi-use-host-threads",
    ),
    "Refinement ends when the scaled residual is below 16.": ("--tolerance",),
    "`linproof bench` measures the single components.": ("--skip-tests", "--gemm-iterations"),
    "--json records each GPU's clocks, power and temperature, and `linproof check` judges them.": (
        "--monitor-gpu",
        "--monitor-gpu-interval",
        "--monitor-gpu-clock-warning",
        "--monitor-gpu-power-warning",
        "--monitor-gpu-temp-warning",
        "--monitor-gpu-pcie-width-warning",
        "--monitor-gpu-pcie-gen-warning",
    ),
}
IGNORED_FLAGS = tuple(flag for flags in _IGNORED.values() for flag in flags)


def ignored_flags_note(given: tuple[str, ...]) -> Iterator[Finding]:
    """Yield one note for all the flags, if there are any."""
    if given:
        reasons = " ".join(reason for reason, flags in _IGNORED.items() if set(flags) & set(given))
        flags = "These flags of NVIDIA's HPL-MxP have" if given[1:] else "This flag of NVIDIA's HPL-MxP has"
        yield Finding("flags-ignored", "info", "xhpl_mxp", f"{flags} no effect: {', '.join(given)}. {reasons}")


def mxp_words(options: "RunOptions") -> list[str]:
    """Return the arguments of xhpl_mxp that ask for this run, with NVIDIA's flag wherever there is one."""
    grid = options.grids[0] if options.grids and not options.grids[1:] else None
    values = {
        "--n": options.size,
        "--nb": options.nbs[0] if len(options.nbs) == 1 else None,
        "--nprow": grid and grid[0],
        "--npcol": grid and grid[1],
        "--nporder": options.pmap,
        "--test-loop": options.test_loop if options.test_loop > 1 else None,
        "--ucx-tls": options.ucx_tls,
    }
    words = [word for flag, value in values.items() if value is not None for word in (flag, str(value))]
    rest = replace(options, size=None, pmap=None, math="fp64", nb=options.nb if options.nbs[1:] else None)
    return words + replace(rest, grid=None if grid else options.grid).as_words()
