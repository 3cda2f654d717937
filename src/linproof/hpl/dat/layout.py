"""The layout of HPL.dat. The reader, the writer and the model of netlib's reader all follow this table."""

from typing import NamedTuple

from linproof.hpl.dat.record import Dat
from linproof.hpl.problem import SolverOptions

HEADER_LINES = 4
MOST_VALUES = 20
_FP64 = SolverOptions()


class Field(NamedTuple):
    # The name that netlib's messages use.
    name: str
    # The words that follow the values in netlib's own file.
    label: str
    # The name of a list on its count line. Q has none, since it shares the count of P.
    counted_as: str | None = None
    least: int | None = None
    # The attribute of `Dat` that holds the values as they are in the file.
    attribute: str | None = None
    # netlib silently replaces a value outside `known` with `fallback`.
    known: range | None = None
    fallback: int = 0

    def as_attribute(self, values: list[int]) -> tuple[int, ...] | int:
        kept = tuple(value if self.known is None or value in self.known else self.fallback for value in values)
        return kept if self.counted_as else kept[0]

    @property
    def count_error(self) -> str:
        number = "number" if self.name == "PFACT" else "Number"
        return f"{number} of values of {self.counted_as} is less than 1 or greater than {MOST_VALUES}"

    @property
    def value_error(self) -> str | None:
        return None if self.least is None else f"Value of {self.name} less than {self.least}"


N = Field("N", "Ns", "N", 0, "ns")
NB = Field("NB", "NBs", "NB", 1, "nbs")
PMAP = Field("PMAP", "PMAP process mapping (0=Row-,1=Column-major)")
P = Field("P", "Ps", "grids", 1)
Q = Field("Q", "Qs", None, 1)
THRESHOLD = Field("threshold", "threshold", attribute="threshold")
PFACT = Field("PFACT", "PFACTs (0=left, 1=Crout, 2=Right)", "PFACT", attribute="pfacts", known=range(3), fallback=2)
NBMIN = Field("NBMIN", "NBMINs (>= 1)", "NBMIN", 1, "nbmins")
NDIV = Field("NDIV", "NDIVs", "NDIV", 2, "ndivs")
RFACT = Field("RFACT", "RFACTs (0=left, 1=Crout, 2=Right)", "RFACT", attribute="rfacts", known=range(3), fallback=2)
BCAST = Field("BCAST", "BCASTs (0=1rg,1=1rM,2=2rg,3=2rM,4=Lng,5=LnM)", "BCAST", None, "bcasts", range(6), fallback=1)
DEPTH = Field("DEPTH", "DEPTHs (>=0)", "DEPTH", 0, "depths")
SWAP = Field("SWAP", "SWAP (0=bin-exch,1=long,2=mix)", attribute="swap", known=range(3), fallback=1)
SWAP_THRESHOLD = Field("swapping threshold", "swapping threshold", attribute="swap_threshold", known=range(1 << 31))
L1 = Field("L1", "L1 in (0=transposed,1=no-transposed) form", attribute="l1", known=range(2))
U = Field("U", "U  in (0=transposed,1=no-transposed) form", attribute="u", known=range(2))
EQUIL = Field("EQUIL", "Equilibration (0=no,1=yes)", attribute="equil", known=range(2), fallback=1)
ALIGN = Field("ALIGN", "memory alignment in double (> 0)", attribute="align", known=range(1, 1 << 31), fallback=4)

# Lines 5 to 25, and then lines 26 to 31, which some ports replace or leave out.
REQUIRED = (N, NB, PMAP, P, Q, THRESHOLD, PFACT, NBMIN, NDIV, RFACT, BCAST, DEPTH)
TRAILING = (SWAP, SWAP_THRESHOLD, L1, U, EQUIL, ALIGN)
# rocHPL-MxP's 14 lines have one grid and no count for it.
ROCHPL_MXP = (N, NB, PMAP, P._replace(counted_as=None), Q, THRESHOLD, BCAST)


def line_numbers(fields: tuple[Field, ...]) -> dict[Field, int]:
    """Return the line of each field's values, counted from 1. A list's count is on the line before."""
    numbers, line = {}, HEADER_LINES
    for field in fields:
        line += 2 if field.counted_as else 1
        numbers[field] = line
    return numbers


LINES = line_numbers(REQUIRED)


def lines_of(*fields: Field) -> str:
    """Name the lines of these fields for a message: "line 6", or "lines 11 and 12"."""
    return ("line " if len(fields) == 1 else "lines ") + " and ".join(str(LINES[field]) for field in fields)


def format_dat(dat: Dat, solver: SolverOptions = _FP64) -> str:
    """Return the text of an HPL.dat. It has no field for the `solver`'s options, so its title names them."""
    ps, qs = zip(*dat.grids, strict=True)
    derived = {P: ps, Q: qs, PMAP: int(dat.pmap == "column")}
    device = {"stdout": 6, "stderr": 7}.get(dat.output, 8)
    rows = [
        (dat.output if device == 8 else "HPL.out", "output file name (if any)"),
        (str(device), "device out (6=stdout,7=stderr,file)"),
    ]
    for field in REQUIRED + TRAILING:
        value = getattr(dat, field.attribute) if field.attribute else derived[field]
        values = value if isinstance(value, tuple) else (value,)
        if field.counted_as:
            rows.append((str(len(values)), f"# of values of {field.counted_as}"))
        # Values are one space apart, since netlib misreads a line with more.
        rows.append((" ".join(map(str, values)), field.label))
    flags, name = " ".join(solver.as_words()), " for HPL-MxP" if solver.is_mixed else ""
    header = f"HPLinpack benchmark input file\nWritten by linproof{name}{flags and f': run it with {flags}'}\n"
    return header + "".join(f"{value:<12} {label}\n" for value, label in rows)
