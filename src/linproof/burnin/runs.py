"""A campaign's runs in memory. A day on 8,000 GPUs makes 45 million, so a run is a row of an array, not an object.

A row holds what the run measured, and the number of its kind: the fields that it shares with like runs, such as its
load, digest and error. The rows of one unit's runs of one figure are a series.
"""

import copy
import math
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self, overload

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from linproof.burnin.batches import LikeRuns, Where, shared_part, where_of
from linproof.burnin.loads import Load
from linproof.burnin.records import StoredRun

CONDITIONS = ("temperature", "watts", "clock_mhz")
_MEASURED = ("at", "rate", "seconds", *CONDITIONS)
_EXACT = np.dtype([("kind", "u4"), *((name, "f8") for name in _MEASURED)])
# 20 bytes, with seven digits of a time or rate and three of the rest. The files keep all digits.
_COMPACT = np.dtype([("kind", "u4"), *((name, "f4" if name in ("at", "rate") else "f2") for name in _MEASURED)])
MOST_EXACT_RUNS = 2_000_000
# A row's seconds are in units of this many, since half precision ends at 65,504.
_SECONDS = 64
# New rows are sorted into their series when this many wait, or when one is needed.
_MOST_WAITING = 1_000_000

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


class Figure(NamedTuple):
    """What the runs of a series have in common, apart from where they ran."""

    load: Load
    variant: str
    hardware: str
    n: int | None
    port: str | None


def _is_bad(kind: StoredRun) -> bool:
    return bool(kind.wrong or kind.error)


def _is_unusual(kind: StoredRun) -> bool:
    return _is_bad(kind) or kind.shared or kind.absent


def is_shared(kind: StoredRun) -> bool:
    return kind.shared


def is_rerun(kind: StoredRun) -> bool:
    return kind.rerun


def _has_error(kind: StoredRun) -> bool:
    return bool(kind.error)


def _are_rates(rows: NDArray[np.void]) -> Mask:
    rates = rows["rate"]
    return (rates > 0) & (rates < math.inf)


def _floats(values: list[float | None]) -> Floats | float:
    """Return a column as numbers, with NaN for None. NumPy's own conversion is slow, above all for None."""
    if values[0] is None and values.count(None) == len(values):
        return math.nan
    try:
        return np.frombuffer(struct.pack(f"{len(values)}d", *values))
    except struct.error:
        return np.array(values, np.float64)


class RunRows(NamedTuple):
    """Like runs as bytes, which pass quickly from the process that has decoded them."""

    shared: StoredRun
    # The time of the last one.
    at: float
    # The stored text of each one's `Where`, divided by NUL, which JSON never holds.
    places: bytes
    # Exact rows, whose kind is not yet set.
    rows: bytes

    @classmethod
    def of(cls, runs: LikeRuns) -> Self:
        rows = np.zeros(len(runs.where), _EXACT)
        for name in _MEASURED:
            rows[name] = _floats(getattr(runs, name))
        return cls(runs.shared, runs.at[-1], b"\0".join(runs.where), rows.tobytes())


def _known(value: float) -> float | None:
    return None if math.isnan(value) else value


class Runs(Sequence[StoredRun]):
    """Runs of one series, in order. Each is made when it is asked for, without the time at which it started."""

    __slots__ = ("_rows", "_where", "figure", "gpu", "hosts", "is_plain", "peer", "table")

    def __init__(self, table: "RunTable", figure: Figure, where: Where, rows: NDArray[np.void], is_plain: bool) -> None:
        """`is_plain` says that all runs are good, and none is shared or absent. That spares nearly every search."""
        self.table, self.figure, self._where, self._rows, self.is_plain = table, figure, where, rows, is_plain
        self.hosts, self.gpu, self.peer = where

    @property
    def load(self) -> Load:
        return self.figure.load

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> StoredRun: ...

    @overload
    def __getitem__(self, index: slice | Mask) -> "Runs": ...

    def __getitem__(self, index: int | slice | Mask) -> "StoredRun | Runs":
        if not isinstance(index, int):
            is_all = not isinstance(index, slice) and np.count_nonzero(index) == len(index)
            return self if is_all else Runs(self.table, self.figure, self._where, self._rows[index], self.is_plain)
        kind, at, rate, seconds, temperature, watts, clock_mhz = self._rows.item(index)
        return replace(
            self.table.kinds[int(kind)],
            hosts=self.hosts,
            gpu=self.gpu,
            peer=self.peer,
            at=_known(at) or 0.0,
            rate=_known(rate),
            seconds=(_known(seconds) or 0.0) * _SECONDS,
            temperature=_known(temperature),
            watts=_known(watts),
            clock_mhz=_known(clock_mhz),
        )

    def column(self, name: str) -> Floats:
        """Return one of the measured fields of each run, with NaN for None."""
        values: Floats = self._rows[name].astype(np.float64)
        return values * _SECONDS if name == "seconds" else values

    @property
    def rates(self) -> Floats:
        return self.column("rate")

    @property
    def kinds(self) -> NDArray[np.uint32]:
        """The place of each run's kind in `table.kinds`."""
        return self._rows["kind"]

    def each(self, read: Callable[[StoredRun], object]) -> NDArray[Any]:
        """Return `read` of each run's kind. Its results are kept, so pass the same function each time."""
        return self.table.of_kinds(read).take(self.kinds)

    def good(self, *, or_failed: bool = False) -> "Runs":
        """Return the runs that gave a right answer and a rate, and if asked also those with an error."""
        if self.is_plain:
            return self
        good: Mask = _are_rates(self._rows) & ~self.each(_is_bad)
        return self[good | self.each(_has_error) if or_failed else good]

    def first_failed(self) -> StoredRun | None:
        """Return the first run with an error."""
        return None if self.is_plain else next(iter(self[self.each(_has_error)]), None)

    def unshared(self) -> "Runs":
        """Return the runs in which no other process used the GPU, or all runs if there are none such."""
        return self if self.is_plain else self[~self.each(is_shared)] or self


class _Places(dict[bytes, tuple[bytes, Where]]):
    """Each stored text of a `Where`, and its value. Many series have the same, which are kept once."""

    def __missing__(self, text: bytes) -> tuple[bytes, Where]:
        return self.setdefault(text, (text, msgspec.json.decode(text, type=Where)))


class _Numbers(dict[bytes, int]):
    """The numbers of the series of one figure, by the stored text of where they ran. A new one gets the next number."""

    def __init__(self, rows: list[bytes], places: _Places) -> None:
        self._rows, self._places = rows, places
        self.by_place: dict[Where, int] = {}

    def of(self, where: Where) -> int:
        if (number := self.by_place.setdefault(where, len(self._rows))) == len(self._rows):
            self._rows.append(b"")
        return number

    def __missing__(self, text: bytes) -> int:
        text, where = self._places[text]
        return self.setdefault(text, self.of(where))


class RunTable:
    def __init__(self, runs: Iterable[StoredRun] = ()) -> None:
        self.kinds: list[StoredRun] = []
        # The latest attempt's kinds. No two attempts share one, so a row's kind gives its attempt too.
        self._kind_numbers: dict[StoredRun, int] = {}
        self._first_kinds: list[int] = []
        self._of_kinds: dict[Hashable, NDArray[Any]] = {}
        self._series: dict[Figure, _Numbers] = {}
        self._places = _Places()
        self._rows: list[bytes] = []
        self._not_plain: set[int] = set()
        self._type, self._count, self._sorted = _EXACT, 0, 0
        # The rows that are not yet in their series: those of single runs, and bytes with their series' numbers.
        self._single: list[tuple[int, tuple[object, ...]]] = []
        self._waiting: list[tuple[NDArray[np.uint32], bytes]] = []
        # If set, it shows only the runs of these kinds.
        self._shown: range | None = None
        for run in runs:
            self.add(run)

    def __len__(self) -> int:
        return self._count if self._shown is None else sum(map(len, self.series()))

    def __iter__(self) -> Iterator[StoredRun]:
        """Yield every run, series by series. That is too slow for a large fleet."""
        return (run for runs in self.series() for run in runs)

    def begin_attempt(self) -> None:
        self._first_kinds.append(len(self.kinds))
        self._kind_numbers.clear()

    def _numbers_of(self, kind: StoredRun) -> tuple[int, _Numbers]:
        """Return the number of a kind, and those of the series of its figure."""
        if (number := self._kind_numbers.setdefault(kind, len(self.kinds))) == len(self.kinds):
            self.kinds.append(kind)
        figure = Figure(kind.load, kind.variant, kind.hardware, kind.n, kind.port)
        if figure not in self._series:
            self._series[figure] = _Numbers(self._rows, self._places)
        return number, self._series[figure]

    def add(self, entry: StoredRun | RunRows) -> None:
        if isinstance(entry, StoredRun):
            kind, series = self._numbers_of(shared_part(entry))
            row = kind, entry.at, entry.rate, entry.seconds, entry.temperature, entry.watts, entry.clock_mhz
            self._single.append((series.of(where_of(entry)), row))
            self._count += 1
        else:
            self._join_single_runs()
            kind, series = self._numbers_of(entry.shared)
            rows = np.frombuffer(bytearray(entry.rows), _EXACT)
            rows["kind"] = kind
            numbers = map(series.__getitem__, entry.places.split(b"\0"))
            self._waiting.append((np.fromiter(numbers, np.uint32, len(rows)), rows.tobytes()))
            self._count += len(rows)
        if self._count - self._sorted >= _MOST_WAITING:
            self._sort_in()

    def _join_single_runs(self) -> None:
        if self._single:
            numbers, rows = zip(*self._single, strict=True)
            self._waiting.append((np.array(numbers, np.uint32), np.array(list(rows), _EXACT).tobytes()))
            self._single.clear()

    def _sort_in(self) -> None:
        """Move the waiting rows to the ends of their series."""
        self._join_single_runs()
        numbers = np.concatenate([each for each, _ in self._waiting])
        # As bytes, since NumPy would join them field by field.
        rows = np.frombuffer(bytearray().join(each for _, each in self._waiting), _EXACT)
        self._waiting.clear()
        rows["seconds"] /= _SECONDS
        with np.errstate(over="ignore"):
            if self._count > MOST_EXACT_RUNS and self._type is _EXACT:
                self._type = _COMPACT
                self._rows[:] = [np.frombuffer(each, _EXACT).astype(_COMPACT).tobytes() for each in self._rows]
            rows = rows.astype(self._type, copy=False)
        self._not_plain.update(numbers[~_are_rates(rows) | self.of_kinds(_is_unusual).take(rows["kind"])].tolist())
        order = np.argsort(numbers, kind="stable")
        numbers, data = numbers[order], rows.take(order).tobytes()
        starts = np.flatnonzero(np.diff(numbers, prepend=-1))
        bounds = pairwise((*(starts * self._type.itemsize).tolist(), len(data)))
        for number, (start, end) in zip(numbers[starts].tolist(), bounds, strict=True):
            self._rows[number] += data[start:end]
        self._sorted = self._count

    def of_kinds(self, read: Callable[[StoredRun], object]) -> NDArray[Any]:
        """Return `read` of each kind."""
        known = self._of_kinds.get(read)
        if known is None or len(known) < len(self.kinds):
            known = self._of_kinds[read] = np.array(list(map(read, self.kinds)))
        return known

    def rewrite_errors(self, change: Callable[[str], str]) -> None:
        self.kinds[:] = [replace(kind, error=change(kind.error)) if kind.error else kind for kind in self.kinds]

    def places(self, *loads: Load) -> Iterator[Where]:
        """Yield where these loads have run. It is quicker than `series`."""
        return (where for figure, numbers in self._series.items() if figure.load in loads for where in numbers.by_place)

    def series(self, loads: Iterable[Load] = Load) -> Iterator[Runs]:
        """Yield each series of these loads: figure by figure, and each in the order of their first runs."""
        if self._sorted < self._count:
            self._sort_in()
        wanted = set(loads)
        for figure, numbers in self._series.items():
            for where, number in numbers.by_place.items() if figure.load in wanted else ():
                rows = np.frombuffer(self._rows[number], self._type)
                if self._shown is not None:
                    rows = rows[slice(*rows["kind"].searchsorted((self._shown.start, self._shown.stop)))]
                if len(rows):
                    yield Runs(self, figure, where, rows, number not in self._not_plain)

    def of_attempt(self, number: int) -> Self:
        """Return a view of the runs of one attempt, of which the first is 0. Nothing may be added to it."""
        if self._sorted < self._count:
            self._sort_in()
        view, ends = copy.copy(self), [*self._first_kinds, len(self.kinds)]
        view._shown = range(ends[number], ends[number + 1])
        return view
