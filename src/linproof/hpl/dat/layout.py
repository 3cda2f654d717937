"""Which line of an HPL.dat holds what. The reader, the writer and the netlib model all follow this table."""

from typing import NamedTuple

from linproof.hpl.dat.record import Dat

HEADER_LINES = 4
MOST_VALUES = 20


class Field(NamedTuple):
    # As netlib's messages call it.
    name: str
    # The words that follow the values in netlib's own file.
    label: str
    # For a list: what its count line calls it. Q has none, since it shares the count of P.
    counted_as: str | None = None
    least: int | None = None

    @property
    def count_error(self) -> str:
        number = "number" if self.name == "PFACT" else "Number"
        return f"{number} of values of {self.counted_as} is less than 1 or greater than {MOST_VALUES}"

    @property
    def value_error(self) -> str | None:
        return None if self.least is None else f"Value of {self.name} less than {self.least}"


N = Field("N", "Ns", "N", 0)
NB = Field("NB", "NBs", "NB", 1)
PMAP = Field("PMAP", "PMAP process mapping (0=Row-,1=Column-major)")
P = Field("P", "Ps", "grids", 1)
Q = Field("Q", "Qs", None, 1)
THRESHOLD = Field("threshold", "threshold")
PFACT = Field("PFACT", "PFACTs (0=left, 1=Crout, 2=Right)", "PFACT")
NBMIN = Field("NBMIN", "NBMINs (>= 1)", "NBMIN", 1)
NDIV = Field("NDIV", "NDIVs", "NDIV", 2)
RFACT = Field("RFACT", "RFACTs (0=left, 1=Crout, 2=Right)", "RFACT")
BCAST = Field("BCAST", "BCASTs (0=1rg,1=1rM,2=2rg,3=2rM,4=Lng,5=LnM)", "BCAST")
DEPTH = Field("DEPTH", "DEPTHs (>=0)", "DEPTH", 0)
SWAP = Field("SWAP", "SWAP (0=bin-exch,1=long,2=mix)")
SWAP_THRESHOLD = Field("swapping threshold", "swapping threshold")
L1 = Field("L1", "L1 in (0=transposed,1=no-transposed) form")
U = Field("U", "U  in (0=transposed,1=no-transposed) form")
EQUIL = Field("EQUIL", "Equilibration (0=no,1=yes)")
ALIGN = Field("ALIGN", "memory alignment in double (> 0)")

# Lines 5 to 25, and then lines 26 to 31, which some ports replace or leave out.
REQUIRED = (N, NB, PMAP, P, Q, THRESHOLD, PFACT, NBMIN, NDIV, RFACT, BCAST, DEPTH)
TRAILING = (SWAP, SWAP_THRESHOLD, L1, U, EQUIL, ALIGN)
# rocHPL-MxP's 14 lines have one grid and no count for it.
ROCHPL_MXP = (N, NB, PMAP, P._replace(counted_as=None), Q, THRESHOLD, BCAST)


def line_numbers(fields: tuple[Field, ...]) -> dict[Field, int]:
    """The line of each field's values, from 1. A count is on the line before."""
    numbers, line = {}, HEADER_LINES
    for field in fields:
        line += 2 if field.counted_as else 1
        numbers[field] = line
    return numbers


LINES = line_numbers(REQUIRED)


def lines_of(*fields: Field) -> str:
    """As a fix names them: "line 6", "lines 11 and 12"."""
    return ("line " if len(fields) == 1 else "lines ") + " and ".join(str(LINES[field]) for field in fields)


def format_dat(dat: Dat) -> str:
    ps, qs = zip(*dat.grids, strict=True)
    values: dict[Field, tuple[float, ...]] = {
        N: dat.ns,
        NB: dat.nbs,
        PMAP: (int(dat.pmap == "column"),),
        P: ps,
        Q: qs,
        THRESHOLD: (dat.threshold,),
        PFACT: dat.pfacts,
        NBMIN: dat.nbmins,
        NDIV: dat.ndivs,
        RFACT: dat.rfacts,
        BCAST: dat.bcasts,
        DEPTH: dat.depths,
        SWAP: (dat.swap,),
        SWAP_THRESHOLD: (dat.swap_threshold,),
        L1: (dat.l1,),
        U: (dat.u,),
        EQUIL: (dat.equil,),
        ALIGN: (dat.align,),
    }
    device = {"stdout": 6, "stderr": 7}.get(dat.output, 8)
    rows = [
        (dat.output if device == 8 else "HPL.out", "output file name (if any)"),
        (str(device), "device out (6=stdout,7=stderr,file)"),
    ]
    for field in REQUIRED + TRAILING:
        if field.counted_as:
            rows.append((str(len(values[field])), f"# of values of {field.counted_as}"))
        # One blank apart: netlib loses its place after more.
        rows.append((" ".join(map(str, values[field])), field.label))
    header = "HPLinpack benchmark input file\nWritten by linproof plan\n"
    return header + "".join(f"{value:<12} {label}\n" for value, label in rows)
