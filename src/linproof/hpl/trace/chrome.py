"""Chrome's trace event format, which Perfetto opens: a JSON object with one event on each line."""

import json
import re
from collections.abc import Iterator
from typing import BinaryIO

from linproof.core.files import FORMAT
from linproof.core.overwriting import Kind, first_bytes, last_bytes
from linproof.core.text import printable
from linproof.core.version import __version__
from linproof.hpl.options import MOST_RANKS
from linproof.hpl.plan.record import Plan
from linproof.hpl.problem import Problem
from linproof.hpl.result import Result, shape
from linproof.hpl.trace.record import TraceSummary, Track
from linproof.hpl.trace.tracks import WAITING, microseconds
from linproof.launch.binding import Placement

_OPENING = '{"traceEvents":[\n'
CLOSING = f'\n],"otherData":{{"program":"linproof","format":{FORMAT},"version":"{__version__}"}}}}\n'
_ANY_CLOSING = re.compile(rb'\n\],"otherData":\{"program":"linproof","format":([0-9]{1,9}),"version":"[^"]*"\}\}\n\Z')
_TEST_TRACK = "test"
# The next test starts after a gap of this share of a test's length. The real gap is not part of any solve.
_GAP = 0.02


def _is_trace(file: BinaryIO) -> bool:
    closing = _ANY_CLOSING.search(last_bytes(file))
    return bool(first_bytes(file).startswith(_OPENING.encode()) and closing and int(closing[1]) <= FORMAT)


TRACE = Kind("the trace of `linproof run` or `xhpl`", _is_trace)


def _event(**fields: object) -> str:
    return ",\n" + json.dumps(fields, separators=(",", ":"))


def _pid(rank: int) -> int:
    # Viewers take process 0 for Linux's idle task.
    return rank + 1


def _process_name(plan: Plan, placement: Placement) -> str:
    assert plan.dat
    grids = (Problem(0, 1, p, q, column_major=plan.dat.pmap == "column") for p, q in dict.fromkeys(plan.dat.grids))
    positions = [
        "row {}, column {} of {}x{}".format(*grid.position(placement.rank), grid.p, grid.q)
        for grid in grids
        if placement.rank < grid.ranks
    ]
    device = "CPU" if placement.gpu is None else f"GPU {placement.gpu}"
    return f"rank {placement.rank} on {printable(placement.host)}, {device}: {'; '.join(positions) or 'in no grid'}"


def opening(plan: Plan) -> str:
    """Return the start of a file, which names the ranks. Any events may follow, and then `CLOSING`."""
    events = (
        _event(ph="M", name=name, pid=_pid(placement.rank), args=arguments)
        for placement in plan.placements
        for name, arguments in (
            ("process_name", {"name": _process_name(plan, placement)}),
            ("process_sort_index", {"sort_index": placement.rank}),
        )
    )
    return _OPENING + "".join(events).removeprefix(",\n")


class TraceEvents:
    """Formats the tests of a run, one after another in time. Each event's text starts with its comma."""

    def __init__(self) -> None:
        self._tids: dict[tuple[int, str], int] = {}
        # In microseconds: where the current test starts in the file, and the end of its last span so far.
        self._origin = self._length = 0

    def _track(self, rank: int, name: str) -> tuple[int, str]:
        """Return a track's thread id, and the events that name it if it is new."""
        if (rank, name) in self._tids:
            return self._tids[rank, name], ""
        # Perfetto expects a thread id to differ from those of all other threads and processes, as in Linux.
        tid = self._tids[rank, name] = _pid(MOST_RANKS) + len(self._tids)
        order = {_TEST_TRACK: 0, WAITING: 1}.get(name, tid)
        naming = _event(ph="M", name="thread_name", pid=_pid(rank), tid=tid, args={"name": name})
        return tid, naming + _event(
            ph="M", name="thread_sort_index", pid=_pid(rank), tid=tid, args={"sort_index": order}
        )

    def of_track(self, rank: int, track: Track) -> Iterator[str]:
        tid, naming = self._track(rank, track.name)
        yield naming
        for span in track.spans:
            self._length = max(self._length, span.stop)
            flops = f',"flops":{span.flops:.0f}' if span.flops else ""
            # json.dumps would take five times as long, and the names of spans need no escapes.
            yield (
                f',\n{{"ph":"X","name":"{span.name}","cat":"{span.name.partition(" ")[0]}","pid":{_pid(rank)},'
                f'"tid":{tid},"ts":{self._origin + span.start},"dur":{span.stop - span.start},'
                f'"args":{{"step":{span.step}{flops}}}}}'
            )

    def of_test(self, result: Result, summary: TraceSummary) -> str:
        """Return the spans of a test as a whole. They come after those of its tracks."""
        sample, length = summary.sample, max(self._length, microseconds(result.seconds))
        name = shape(result) + (", HPL-MxP" if result.mixed_precision else "")
        name += "" if sample.stride == 1 else f" (a sample: {sample.label})"
        arguments = {"result": summary.result, "gflops": result.gflops, "steps": sample.steps, "kept": sample.label}
        events: list[str] = []
        for rank in range(len(summary.ranks) if sample.stride else 1):
            tid, naming = self._track(rank, _TEST_TRACK)
            place = {"pid": _pid(rank), "tid": tid, "ts": self._origin, "dur": length}
            events += naming, _event(ph="X", name=name, cat=_TEST_TRACK, **place, args=arguments)
        self._length = length
        return "".join(events)

    def next_test(self) -> None:
        self._origin, self._length = self._origin + int((1 + _GAP) * self._length) + 1, 0
