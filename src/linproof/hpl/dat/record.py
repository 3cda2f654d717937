"""The content of an HPL.dat. For a run without a file, the planner makes this record."""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Literal

import msgspec

from linproof.core.finding import Finding
from linproof.core.text import count_of
from linproof.hpl.problem import Problem


class Dat(msgspec.Struct, frozen=True):
    ns: tuple[int, ...]
    nbs: tuple[int, ...]
    grids: tuple[tuple[int, int], ...]
    threshold: float = 16.0
    pmap: Literal["row", "column"] = "row"
    # "stdout", "stderr" or a file name.
    output: str = "stdout"
    depths: tuple[int, ...] = (1,)
    # From here on, values are only echoed and looped over. The defaults come closest to what the solver does.
    pfacts: tuple[int, ...] = (2,)
    nbmins: tuple[int, ...] = (1,)
    ndivs: tuple[int, ...] = (2,)
    rfacts: tuple[int, ...] = (2,)
    bcasts: tuple[int, ...] = (0,)
    swap: int = 1
    swap_threshold: int = 0
    l1: int = 0
    u: int = 0
    equil: int = 0
    align: int = 16
    # The program whose layout the file has, if that is not netlib's.
    dialect: str | None = None

    @property
    def checked(self) -> bool:
        return self.threshold > 0

    @property
    def _knobs(self) -> tuple[tuple[int, ...], ...]:
        return self.depths, self.bcasts, self.rfacts, self.pfacts, self.nbmins, self.ndivs

    @property
    def repeats(self) -> int:
        """The number of tests of each shape."""
        return prod(map(len, self._knobs))

    @property
    def test_count(self) -> int:
        return len(self.grids) * len(self.ns) * len(self.nbs) * self.repeats

    def shapes(self) -> Iterator[Problem]:
        for (p, q), n, nb in product(self.grids, self.ns, self.nbs):
            yield Problem(n, nb, p, q, column_major=self.pmap == "column")

    def tests(self) -> Iterator[Problem]:
        """Yield all tests in netlib's order."""
        for shape, (depth, bcast, rfact, pfact, nbmin, ndiv) in product(self.shapes(), product(*self._knobs)):
            variant = f"W{self.pmap[0].upper()}{depth}{bcast}{'LCR'[rfact]}{ndiv}{'LCR'[pfact]}{nbmin}"
            yield msgspec.structs.replace(shape, look_ahead=depth > 0, variant=variant)


def check_dat(dat: Dat, name: str, *, is_mixed: bool) -> Iterator[Finding]:
    evidence = "PFACT, NBMIN, NDIV, RFACT, BCAST, SWAP, L1, U, EQUIL and ALIGN are accepted and have no effect."
    if (repeats := dat.repeats // len(dat.depths)) > 1:
        evidence += f" Their lists only make each test run {count_of(repeats, 'time')}."
    yield Finding("dat-knobs-ignored", "info", name, evidence)
    if dat.dialect == "rochpl-mxp" and not is_mixed:
        evidence = "It has rocHPL-MxP's layout. Its sizes and grid are used, but the solve is in FP64."
        yield Finding("dat-dialect", "info", name, evidence, "For HPL-MxP, add --math mixed.")
    elif dat.dialect == "hpl-gpu":
        evidence = "It has HPL-GPU's layout. Its seed is not used: the matrix is always netlib's."
        yield Finding("dat-dialect", "info", name, evidence)
    if not dat.checked:
        evidence = f"The threshold of {dat.threshold:g} switches the residual check off: errors will not be detected."
        yield Finding("residual-unchecked", "warn", name, evidence, "Write 16.0 as the threshold.")
