"""The parts of a trace, on made-up timelines: the breakdown, the tracks, the sample, and who held up the others."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from machines import planned, server
from msgspec.structs import replace

from linproof.cli import trace_text
from linproof.core.messages import as_line
from linproof.hpl.events import Traced, TrackPart
from linproof.hpl.problem import Problem
from linproof.hpl.result import Result
from linproof.hpl.timeline import Span
from linproof.hpl.trace.breakdown import PRIORITY, seconds_by_activity
from linproof.hpl.trace.chrome import CLOSING, opening
from linproof.hpl.trace.collector import TraceCollector
from linproof.hpl.trace.holdup import find_holdup, update_work
from linproof.hpl.trace.sampling import MOST_SPANS, SpanCount, choose_stride
from linproof.hpl.trace.tracks import tracks_of
from linproof.launch.binding import Placement

STEPS = 40


def random_spans(seed):
    chance = random.Random(seed)
    ends = (sorted((chance.randrange(100), chance.randrange(100))) for _ in range(chance.randrange(25)))
    return [Span(chance.choice(PRIORITY[:-1]), chance.randrange(5), chance.randrange(3), *each) for each in ends]


def timeline(seed, *, rate=lambda step: 1.0, work=1.0, noise=0.02, panel=0.0, broadcast=0.0, scale=1.0):
    """Return a GPU's spans. In each step it waits for a broadcast, and a panel then displaces its update."""
    chance, spans, now = random.Random(seed), [], 0.0
    for step in range(STEPS):
        share = scale * (1 - step / STEPS) ** 2
        start = now + broadcast * share
        stop = start + share * (panel + work / rate(step) * chance.lognormvariate(0, noise))
        spans.append(Span("broadcast", step, 2, now, start))
        spans.append(Span("panel", step, 1, start, start + panel * share))
        spans.append(Span("update", step, 3, start, stop, 1e12 * work * share))
        now = stop
    return spans


def length(timelines):
    return max(span.stop for spans in timelines for span in spans)


def holdup_of(timelines):
    seconds = length(timelines)
    totals = [seconds_by_activity(spans, seconds) for spans in timelines]
    waiting = sum(each["broadcast"] + each["idle"] for each in totals) / len(totals)
    return find_holdup([update_work(spans, STEPS) for spans in timelines], seconds, waiting)


def grid(ranks, seed=0, odd=None, **common):
    """Return the timelines of a grid. `odd` has the differences of some ranks."""
    return [timeline(f"{seed} {rank}", **common | (odd or {}).get(rank, {})) for rank in range(ranks)]


def steady(rate):
    return {"rate": lambda step: rate}


def collected(timelines, tests=1, room=MOST_SPANS):
    """Return rank 0's events for each test of a 2x2 grid whose ranks are threads."""
    slots, barrier = [None] * 4, threading.Barrier(4, timeout=20)
    placements = [Placement(rank, f"node{rank // 2}", rank // 2, gpu=rank % 2) for rank in range(4)]

    class World:
        def __init__(self, rank):
            self.rank = rank

        def allgather(self, value):
            slots[self.rank] = value
            barrier.wait()
            values = list(slots)
            barrier.wait()
            return values

        def gather(self, value):
            return self.allgather(value)[: 0 if self.rank else None]

        def bcast(self, value):
            return self.allgather(value)[0]

    def work(rank):
        collector = TraceCollector(World(rank), placements, tests, room)
        return [
            list(collector.collect(Problem(STEPS, 1, 2, 2), length(timelines), timelines[rank])) for _ in range(tests)
        ]

    with ThreadPoolExecutor(4) as ranks:
        first, *others = ranks.map(work, range(4))
    assert others == [[events[-1:] for events in first]] * 3
    return first


def text_of(timelines, **options):
    traces = [events[-1].summary for events in collected(timelines, **options)]
    results = [Result(STEPS, 1, 2, 2, length(timelines), 1.0, 0.1, True)] * len(traces)
    return trace_text.summary("t.json", results, traces, is_written=True)


def test_each_instant_counts_once_for_the_first_activity_that_is_running():
    order = ("panel", "solve", "update", "substitution", "swap", "broadcast", "idle")
    for seed in range(200):
        spans, expected = random_spans(seed), dict.fromkeys(order, 0)
        for instant in range(110):
            running = [span.activity for span in spans if span.start <= instant < span.stop]
            expected[min([*running, "idle"], key=order.index)] += 1
        assert seconds_by_activity(spans, 110) == expected
        assert sum(seconds_by_activity(spans).values()) == max((span.stop for span in spans), default=0)


def test_tracks_nest_keep_every_span_and_have_distinct_names():
    for seed in range(200):
        spans = random_spans(seed)
        *tracks, waits = tracks_of(spans, 110)
        assert len({track.name for track in tracks}) == len(tracks)
        shown = sorted((span.name, span.start / 1e6, span.stop / 1e6) for track in tracks for span in track.spans)
        assert shown == sorted((span.activity, span.start, span.stop) for span in spans)
        for track in tracks:
            assert not any(a.start < b.start < a.stop < b.stop for a in track.spans for b in track.spans)
        totals = seconds_by_activity(spans, 110)
        assert all(a.stop <= b.start for a, b in pairwise(waits.spans))
        assert sum(span.stop - span.start for span in waits.spans) / 1e6 == sum(map(totals.get, PRIORITY[-3:]))


def test_a_wait_says_what_it_is_for_and_a_track_what_it_holds():
    spans = [
        Span("broadcast", 0, 2, 1, 3),
        Span("swap", 0, 0, 3, 6),
        Span("solve", 0, 0, 4, 5),
        Span("update", 0, 3, 6, 9, 1e9),
        Span("broadcast", 1, 2, 7, 10),
        Span("update", 1, 4, 10.000001, 11, 1e9),
    ]
    tracks = tracks_of(spans, 12)
    assert [track.name for track in tracks] == ["swap, solve", "broadcast", "update", "update (2)", "waiting"]
    assert [(span.name.removeprefix("waiting for "), span.step, span.start / 1e6) for span in tracks[-1].spans] == [
        ("the host", 0, 0),
        ("a panel", 0, 1),
        ("a row exchange", 0, 3),
        ("a row exchange", 0, 5),
        ("a panel", 1, 9),
        ("the last rank", 1, 11),
    ]


@pytest.mark.parametrize(("p", "q"), [(32, 32), (30, 35), (128, 128)])
def test_the_sample_of_a_large_grid_fits_and_does_not_favour_a_process_column(p, q):
    stride = choose_stride(Problem(3000, 1, p, q), [SpanCount(90_000, 30)] * (p * q), MOST_SPANS)
    kept = range(0, 3001, stride)
    assert MOST_SPANS / 2 < (30 * len(kept) + 1) * p * q <= MOST_SPANS
    assert len({step % q for step in kept}) == min(len(kept), q)


@pytest.mark.parametrize(("tests", "room", "is_sampled"), [(1, 10_000, False), (1, 200, True), (5, 600, True)])
def test_the_tests_of_a_run_share_the_limit_and_the_summary_covers_every_step(tests, room, is_sampled):
    timelines = grid(4, broadcast=0.1)
    whole, total = collected(timelines)[0][-1].summary, 0
    for number, (*parts, traced) in enumerate(collected(timelines, tests, room)):
        summary = traced.summary
        assert replace(summary, sample=whole.sample) == replace(whole, result=number)
        assert (summary.sample.stride > 1) == is_sampled
        for rank in range(4):
            steps = {span.step for part in parts if part.rank == rank for span in part.track.spans}
            assert steps == set(range(0, STEPS, summary.sample.stride))
        assert summary.sample.spans == sum(len(part.track.spans) for part in parts)
        total += summary.sample.spans + 4
    assert total <= room
    assert ("The file holds 1 step in " in text_of(timelines, tests=tests, room=room)) == is_sampled


def test_without_room_for_one_step_only_the_summary_is_kept():
    [[traced]] = collected(grid(4), room=10)
    assert (type(traced), traced.summary.sample.label) == (Traced, "none of 40 steps")


def test_a_long_track_is_sent_in_short_lines():
    spans = [Span("update", index % STEPS, 3, 9000 + index, 9000.5 + index, 1.234e14) for index in range(2000)]
    [events] = collected([spans] * 4)
    assert max(len(as_line(event)) for event in events) < 65_536
    assert (
        sum(len(each.track.spans) for each in events if type(each) is TrackPart and each.track.name == "update") == 8000
    )


@pytest.mark.parametrize("ranks", [2, 4, 64])
def test_a_slower_rank_is_named_with_its_rate(ranks):
    for seed in range(3):
        holdup = holdup_of(grid(ranks, seed, {1: steady(0.8)}, panel=0.1))
        assert (holdup.cause, holdup.ranks) == ("slower", (1,))
        assert holdup.relative_rate == pytest.approx(0.8, abs=0.02)


def test_every_rank_of_a_slow_node_is_named_and_the_slowest_first():
    holdup = holdup_of(grid(8, odd={4: steady(0.8), 5: steady(0.8), 6: steady(0.6), 7: steady(0.8)}))
    assert (holdup.cause, holdup.ranks[0], sorted(holdup.ranks)) == ("slower", 6, [4, 5, 6, 7])


@pytest.mark.parametrize(("ranks", "noise", "runs"), [(2, 0.15, 60), (8, 0.2, 20), (128, 0.2, 1)])
def test_noise_names_no_rank(ranks, noise, runs):
    assert {holdup_of(grid(ranks, seed, noise=noise, scale=0.3)).cause for seed in range(runs)} == {"none"}


def test_the_tail_of_a_wide_spread_is_not_named():
    chance = random.Random(1)
    holdup = holdup_of(grid(128, odd={rank: steady(chance.gauss(1, 0.05)) for rank in range(128)}))
    assert (holdup.cause, holdup.relative_rate < 0.9) == ("none", True)


@pytest.mark.parametrize(("scale", "cause"), [(0.05, "none"), (1, "slower-at-times")])
def test_one_stall_counts_only_if_it_is_long(scale, cause):
    assert holdup_of(grid(4, odd={2: {"rate": lambda step: 0.2 if step == 3 else 1}}, scale=scale)).cause == cause


def test_more_work_is_told_from_a_lower_rate():
    holdup = holdup_of(grid(4, odd={3: {"work": 1.3}}))
    assert (holdup.cause, holdup.ranks) == ("more-work", (3,))
    assert (holdup.relative_work, holdup.relative_rate) == pytest.approx((1.3 / 1.075, 1), abs=0.02)
    assert holdup_of(grid(4, odd={3: {"work": 1.3}, 0: steady(0.5)})).ranks == (0,)


@pytest.mark.parametrize(
    ("odd", "common"),
    [
        ({"panel": 0.4}, {}),
        ({"work": 0.7, **steady(0.8)}, {"broadcast": 0.5}),
        ({"work": 1.1}, {"broadcast": 1.0}),
    ],
    ids=["panels displace its update", "it is slow but finishes first", "its extra work explains little of the wait"],
)
def test_a_rank_that_differs_but_holds_up_nobody_is_not_named(odd, common):
    assert holdup_of(grid(4, odd={1: odd}, **common)).cause == "none"


def test_a_rank_is_not_slow_because_the_others_update_beside_their_panels():
    timelines = grid(4)
    for spans in timelines[1:]:
        spans += [Span("panel", each.step, 1, each.start, 0.7 * each.start + 0.3 * each.stop) for each in spans[2::3]]
    assert holdup_of(timelines).cause == "none"


def test_a_test_that_is_too_short_shows_nothing():
    assert holdup_of(grid(4, odd={1: steady(0.95)}, scale=1e-4)).cause == "not-shown"
    assert find_holdup([update_work([], 0)] * 2, 1e-4, 1e-4).cause == "not-shown"


@pytest.mark.parametrize(
    ("odd", "common", "words"),
    [
        (
            {3: steady(0.5), 0: steady(0.7)},
            {},
            ("Rank 3 on node1 (GPU 1) held up", "Also slow: rank 0 on node0 (GPU 0)"),
        ),
        ({2: {"work": 1.4}}, {}, ("Rank 2 on node1 (GPU 0) held up", "layout gave it more work. It had 127%")),
        ({}, {"broadcast": 1.0, "noise": 0}, ("No rank stands out", "wait for panels 50% of the time")),
        ({}, {"panel": 1.0, "noise": 0}, ("No rank stands out", "Panels take 50%", "exchange of pivots")),
        ({}, {"scale": 1e-4}, ("too short to compare",)),
    ],
)
def test_the_summary_in_words(odd, common, words):
    text = text_of(grid(4, odd=odd, **common))
    assert [each for each in (*words, "a mean over 4 ranks", "is in t.json") if each not in text] == []


def test_the_summary_of_many_tests_is_short():
    text = text_of(grid(4), tests=6)
    assert (text.count("Where the time went"), "for 2 more tests" in text) == (4, True)


@pytest.mark.parametrize(
    ("gpus", "share", "seconds", "points"),
    [(4, 0.6, 9, True), (4, 0.9, 9, False), (4, 0.6, 0.1, False), (1, 0.6, 9, False)],
)
def test_only_a_grid_that_is_clearly_below_its_forecast_points_to_the_option(gpus, share, seconds, points):
    plan = planned(server(gpus), size=60_000)
    [forecast] = plan.forecasts
    advice = trace_text.advice_to_trace(plan, [Result(*forecast.shape, seconds, share * forecast.gflops, 0.1, True)])
    assert ("60% of the model's rate" in advice, "--trace" in advice, bool(advice)) == (points,) * 3


def test_a_process_is_named_by_rank_host_gpu_and_position_whatever_the_hosts_name():
    plan = planned(server(4), size=60_000, grid=(2, 2))
    plan = replace(plan, placements=tuple(replace(each, host='a"\n\udcff') for each in plan.placements))
    for pmap, position in (("row", "row 0, column 1"), ("column", "row 1, column 0")):
        events = json.loads(opening(replace(plan, dat=replace(plan.dat, pmap=pmap))) + CLOSING)["traceEvents"]
        names = [event["args"]["name"] for event in events if event["name"] == "process_name"]
        assert (len(names), names[1]) == (4, f'rank 1 on a"\\n\\udcff, GPU 1: {position} of 2x2')
