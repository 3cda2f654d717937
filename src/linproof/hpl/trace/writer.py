"""The listener that writes a run's trace."""

import contextlib
import threading
from collections.abc import Callable

from linproof.core.errors import LinproofError
from linproof.core.finding import Finding
from linproof.hpl.dat.record import Dat
from linproof.hpl.events import Ended, Event, Listener, Noted, Planned, Solved, Started, Stopped, Traced, TrackPart
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.record import Plan
from linproof.hpl.result import Result, shape
from linproof.hpl.trace.chrome import TraceEvents, opening
from linproof.hpl.trace.file import TraceFile
from linproof.hpl.trace.record import TraceSummary


class TraceWriter:
    """Takes the spans out of a run's events, and passes on the rest. A failure to write ends the trace, not the run."""

    def __init__(self, options: RunOptions, listener: Listener) -> None:
        self._options, self._listener = options, listener
        self._file: TraceFile | None = None
        self._plan: Plan | None = None
        # The test whose spans are arriving.
        self._result: Result | None = None
        self._events = TraceEvents()
        self._texts: list[str] = []
        self._spans = 0
        self._is_over = False
        # The watchdog sends its event from another thread, and must not end the process in the middle of a write.
        self._lock = threading.RLock()

    def check_file(self, dat: Dat | None) -> None:
        """Check the file. Under a launcher this is done with the plan, so that an error reaches all ranks."""
        if self._file is None and self._options.trace is not None:
            self._file = TraceFile(self._options.trace, self._options, dat)

    def __call__(self, event: Event) -> None:
        match event:
            case Planned(plan):
                self.check_file(plan.dat)
                self._plan = plan
            case Solved(result):
                self._add_test(None)
                self._result = result
            case TrackPart(rank, track):
                self._texts.append("".join(self._events.of_track(rank, track)))
                self._spans += len(track.spans)
                return
            case Traced(summary):
                self._add_test(summary)
            case Ended():
                self._add_test(None)
                self._write(TraceFile.close)
        self._listener(event)
        # The listener comes first here: it may still refuse the run, and a failure must be reported at once.
        if isinstance(event, Started) and (started := self._plan):
            self._write(lambda file: file.begin(opening(started)))
        elif isinstance(event, Stopped):
            self.close()

    def _add_test(self, summary: TraceSummary | None) -> None:
        """Write the test that was solved last, unless that is done. It has no summary if that line was damaged."""
        result, texts, spans = self._result, self._texts, self._spans
        self._result, self._texts, self._spans = None, [], 0
        if result and summary:
            texts.append(self._events.of_test(result, summary))
        if texts:
            self._events.next_test()
            self._write(lambda file: file.append(texts))
        if result and not (summary and summary.sample.spans == spans):
            missing = f"{summary.sample.spans - spans:,} of its spans" if summary else "its summary"
            evidence = f"The trace lacks {missing}: other output of the ranks was mixed into its lines."
            fix = "Send the ranks' debugging output to files, as NCCL_DEBUG_FILE does."
            self._listener(Noted(Finding("trace-incomplete", "warn", shape(result), evidence, fix)))

    def _write(self, write: Callable[[TraceFile], None]) -> None:
        try:
            with self._lock:
                if self._file and not self._is_over:
                    write(self._file)
        except LinproofError as error:
            self.close()
            self._listener(Noted(error.findings[0]))

    def close(self) -> None:
        """Release the file. After a complete run, it has been closed already."""
        with self._lock, contextlib.suppress(LinproofError):
            self._is_over = True
            if self._file:
                self._file.close()
