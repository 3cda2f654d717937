"""Collecting the trace of each test on rank 0. Every rank summarizes and samples its own spans first."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import msgspec

from linproof.backends.comm.base import HostComm
from linproof.hpl.events import Traced, TrackPart
from linproof.hpl.problem import Problem
from linproof.hpl.timeline import Span
from linproof.hpl.trace.breakdown import seconds_by_activity
from linproof.hpl.trace.holdup import UpdateWork, find_holdup, update_work
from linproof.hpl.trace.record import Breakdown, RankSummary, Sample, TraceSummary, Track
from linproof.hpl.trace.sampling import MOST_SPANS, SpanCount, choose_stride, count_spans, sampled
from linproof.hpl.trace.tracks import tracks_of
from linproof.launch.binding import Placement

# An event is one line, which a launcher forwards and a parent buffers. This keeps a line under 64 kB.
_SPANS_PER_EVENT = 800


class _RankReport(NamedTuple):
    summary: RankSummary
    work: UpdateWork
    spans: SpanCount


class TraceCollector:
    """One rank's part in tracing the tests of a run. The tests share the file's room evenly."""

    def __init__(self, world: HostComm, placements: Sequence[Placement], tests: int, room: int = MOST_SPANS) -> None:
        self._world, self._placements, self._tests, self._room = world, placements, tests, room
        self._done = 0

    def collect(self, test: Problem, seconds: float, spans: Sequence[Span]) -> Iterator[TrackPart | Traced]:
        """Yield the kept spans of all ranks on rank 0, and then the summary on every rank. All ranks call it."""
        world, is_in_grid = self._world, self._world.rank < test.ranks
        tracks = tracks_of(spans, seconds) if is_in_grid else []
        own = self._report(test, seconds, spans, tracks) if is_in_grid else None
        reports = [report for report in world.gather(own) if report]
        # The file has one more span on each rank, for the test as a whole.
        room = self._room // max(self._tests - self._done, 1) - test.ranks
        stride = choose_stride(test, [report.spans for report in reports], room) if reports else None
        stride = world.bcast((stride,))[0]

        kept = 0
        # As Python objects, all ranks' spans would take several times the memory.
        for rank, packed in enumerate(world.gather(msgspec.msgpack.encode(sampled(tracks, stride)))):
            for track in msgspec.msgpack.decode(packed, type=list[Track]):
                kept += len(track.spans)
                for first in range(0, len(track.spans), _SPANS_PER_EVENT):
                    yield TrackPart(rank, Track(track.name, track.spans[first : first + _SPANS_PER_EVENT]))

        summary = world.bcast(self._summary(reports, seconds, Sample(test.blocks, stride, kept)) if reports else None)
        self._done += 1
        self._room -= summary.sample.spans + test.ranks if stride else 0
        yield Traced(summary)

    def _report(self, test: Problem, seconds: float, spans: Sequence[Span], tracks: Sequence[Track]) -> _RankReport:
        rank, work = self._world.rank, update_work(spans, test.blocks)
        placement, breakdown = self._placements[rank], Breakdown(**seconds_by_activity(spans, seconds))
        gflops = work.rate / 1e9 if work.rate else None
        summary = RankSummary(
            rank, placement.host, placement.gpu, *test.position(rank), breakdown, sum(work.flops), gflops
        )
        return _RankReport(summary, work, count_spans(tracks))

    def _summary(self, reports: Sequence[_RankReport], seconds: float, sample: Sample) -> TraceSummary:
        ranks = tuple(report.summary for report in reports)
        mean = Breakdown(*map(fmean, zip(*(msgspec.structs.astuple(rank.seconds) for rank in ranks), strict=True)))
        holdup = find_holdup([report.work for report in reports], seconds, mean.waiting)
        return TraceSummary(self._done, mean, holdup, sample, ranks)
