"""The average over the timed solve, against cases that are worked out by hand in the comments."""

import random
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from submitted_runs import START, iso, load, result, submit, unmet, write_log, write_run

from linproof import UsageError
from linproof.hardware.power_average import PowerAverage, Reading, average_of_energy, average_of_power

BERLIN = ZoneInfo("Europe/Berlin")


@pytest.fixture(autouse=True)
def a_run(own_folder_and_no_job):
    write_run(result())


def local(zone, start=START):
    return lambda second: f"{datetime.fromtimestamp(start + second, zone):%Y-%m-%d %H:%M:%S}"


def average(document):
    [meter] = document.power.meters
    return meter.average


def test_the_mean_of_the_readings_inside_the_solve():
    write_log()
    document = submit()
    # The reading at 0 s covers the 10 s before the solve. (7 x 1,200 + 3 x 1,000) / 10 = 1,140.
    assert average(document) == PowerAverage(1140, 10, 10, 10, 0)
    assert (document.watts, document.findings) == (1140, ())
    # (2/3 x 180,000^3 + 3/2 x 180,000^2) / 100 s = 38,880.486 GFLOP/s.
    assert document.gflops_per_watt == pytest.approx(38_880.486 / 1140)


def test_readings_that_reach_outside_the_solve_are_dropped():
    watts = {3: 9000, 13: 1090, 103: 9000}
    write_log(range(-17, 130, 10), lambda second: watts.get(second, 1000))
    # Those at 3 s and 103 s are partly outside. (1,090 + 8 x 1,000) / 9 = 1,010.
    assert average(submit(clock_offset=0)) == PowerAverage(1010, 9, 10, 10, 0)


def test_the_methodologys_example_has_119_readings():
    readings = [Reading(second, 1) for second in range(-3, 610, 5)]
    assert average_of_power(readings, 0, 600).readings == 119


def test_readings_are_weighted_by_their_intervals():
    readings = [Reading(0, 0), Reading(10, 100), Reading(22, 200), Reading(30, 400), Reading(40, 100)]
    # (10 x 100 + 12 x 200 + 8 x 400 + 10 x 100) / 40 = 190.
    assert average_of_power(readings, 0, 40) == PowerAverage(190, 4, 10, 12, 0)


def test_a_rolling_mean_counts_once_its_window_is_inside():
    readings = [Reading(second, 100 if second < 5 else 700) for second in range(1, 61)]
    assert average_of_power(readings, 0, 60, window=5) == PowerAverage(700, 56, 1, 5, 0)


def test_a_short_gap_is_reported_and_not_filled():
    write_run(result(seconds=1000.0, n=400_000))
    write_log([at for at in range(0, 1001, 5) if at not in (105, 110)], lambda at: 1000 if at <= 505 else 2000)
    document = submit(clock_offset=0)
    # 101 readings of 1,000 W less the two that are lacking, and 99 of 2,000 W.
    assert average(document) == PowerAverage(1500, 198, 5, 15, 10)
    assert document.watts == 1500


@pytest.mark.parametrize(
    ("lacking", "watts", "missing", "failed"),
    [
        # (67 x 1,200 + 30 x 1,000) / 97
        (range(11, 14), 110_400 / 97, 3, ["gaps"]),
        # (50 x 1,200 + 30 x 1,000) / 80
        (range(11, 31), 1125, 20, ["reading-interval", "gaps"]),
        # The log ends early, and so shows only the 1,200 W.
        (range(71, 200), 1200, 30, ["reading-interval", "gaps"]),
        # It begins late: (65 x 1,200 + 30 x 1,000) / 95
        (range(-20, 6), 108_000 / 95, 5, ["gaps"]),
    ],
)
@pytest.mark.parametrize("cell", [None, "", "N/A", "0", "9.9E+37"])
def test_a_longer_gap_gives_no_figure(lacking, watts, missing, failed, cell):
    seconds = [at for at in range(-20, 120) if cell is not None or at not in lacking]
    write_log(seconds, lambda at: cell if at in lacking else load(at))
    document = submit(clock_offset=0)
    assert (average(document).watts, average(document).missing_seconds) == (pytest.approx(watts), missing)
    assert unmet(document) == dict.fromkeys(failed, "failed")
    assert (document.watts, document.gflops_per_watt) == (None, None)


def test_readings_may_be_a_tenth_of_the_solve_apart_and_no_more():
    write_log(range(-22, 130, 11), lambda at: 1000)
    assert unmet(submit()) == {"reading-interval": "failed"}
    write_log(range(-300, 600, 300), lambda at: 1000)
    assert unmet(submit()) == {"readings": "failed"}


def test_a_solve_under_a_minute_does_not_meet_level_1():
    write_log(range(-5, 70), lambda at: 1000)
    for seconds, expected in ((59.9, {"core-phase": "failed"}), (60.0, {})):
        write_run(result(seconds=seconds))
        assert unmet(submit()) == expected


def test_an_energy_counter_loses_nothing_in_a_gap():
    seconds = [at for at in range(-8, 120, 5) if at != 42]
    write_log(seconds, lambda at: f"{7000 + at / 2 + 19 * (at > 40):.1f}", heading="Time,Energy (Wh)")
    document = submit(clock_offset=0)
    # From 2 s to 97 s it counts 47.5 + 19 Wh. 66.5 x 3,600 / 95 = 2,520.
    assert average(document) == PowerAverage(pytest.approx(2520), 19, 5, 10, 0)
    assert document.watts == pytest.approx(2520)


def test_a_coarse_counter_adds_to_the_meters_error():
    write_log(watts=lambda at: f"{512 + (at + 200) // 25 / 10:.1f}", heading="Time,Energy.kWh")
    document = submit(clock_offset=0)
    # One step of 0.1 kWh in 0.4 kWh.
    assert (document.power.meters[0].rounding_percent, unmet(document)) == (25, {"meter-accuracy": "failed"})


def test_a_counter_that_falls_gives_no_figure():
    write_log(watts=lambda at: 9000 + at if at < 50 else at, heading="Time,Wh")
    document = submit()
    assert (document.power.measured_watts, unmet(document)) == (None, {"readings": "failed"})
    assert "falls at 2026-03-04 10:00:50 UTC" in document.findings[0].evidence


@pytest.mark.parametrize(
    ("time", "zone"),
    [
        (local(BERLIN), "Europe/Berlin"),
        (local(BERLIN), "+01:00"),
        (local(BERLIN), "UTC+1"),
        (local(ZoneInfo("Asia/Kathmandu")), "+05:45"),
        (local(ZoneInfo("America/Los_Angeles")), ZoneInfo("America/Los_Angeles")),
        # It is the day before there.
        (local(ZoneInfo("Pacific/Pago_Pago")), "-11:00"),
        (lambda at: local(BERLIN)(at) + " CET", "Europe/Berlin"),
        # A zone in the log comes first.
        (lambda at: local(BERLIN)(at) + "+01:00", "Asia/Tokyo"),
        (lambda at: f"{START + at:.0f}", "Asia/Tokyo"),
    ],
)
def test_every_zone_gives_the_same_figure(time, zone):
    write_log(time=time)
    assert submit(time_zone=zone).watts == 1140


def test_a_zone_is_never_assumed():
    write_log(time=local(UTC))
    with pytest.raises(UsageError, match=r"line 2: Its time names no zone.*time_zone"):
        submit()
    write_log(time=lambda at: local(BERLIN)(at) + " CET")
    with pytest.raises(UsageError, match="Its time is in CET, and Asia/Tokyo is then in JST"):
        submit(time_zone="Asia/Tokyo")


def test_a_wrong_zone_gives_no_figure():
    write_log(time=local(BERLIN))
    [finding] = submit(time_zone="UTC").findings
    assert "runs from 2026-03-04 10:56:40 to 2026-03-04 11:05:00 UTC" in finding.evidence
    # A longer log has readings at that time too, of the idle node.
    write_log(range(-4000, 300, 10), lambda at: load(at) + 500, local(BERLIN))
    document = submit(time_zone="UTC")
    assert (document.watts, document.power.meters[0].likely_clock_offset) == (None, 3600)


@pytest.mark.parametrize("order", [1, -1], ids=["oldest first", "newest first"])
@pytest.mark.parametrize("change", [datetime(2026, 3, 29, 1, tzinfo=UTC), datetime(2026, 10, 25, 1, tzinfo=UTC)])
@pytest.mark.parametrize("before", [600, 50, -600])
def test_a_solve_around_a_change_of_summer_time(order, change, before):
    start = change.timestamp() - before
    write_run(result(started=start))
    write_log(range(-700, 800, 10)[::order], time=local(BERLIN, start))
    assert submit(time_zone="Europe/Berlin").watts == 1140


@pytest.mark.parametrize(
    ("start", "zone", "words"),
    [
        (datetime(2026, 10, 25, 0, 30, tzinfo=UTC), "+02:00", "occurs twice in Europe/Berlin"),
        (datetime(2026, 3, 29, 1, 30, tzinfo=UTC), "+01:00", "does not exist in Europe/Berlin"),
    ],
)
def test_an_hour_that_repeats_or_is_skipped_needs_a_fixed_offset(start, zone, words):
    write_run(result(started=start.timestamp()))
    write_log(time=local(UTC, start.timestamp() + 3600 * int(zone[:3])))
    with pytest.raises(UsageError, match=words):
        submit(time_zone="Europe/Berlin")
    assert submit(time_zone=zone).watts == 1140


@pytest.mark.parametrize(
    ("ahead", "stated", "unchecked"),
    [
        # The solve meets 3 idle readings and the 7 of 1,200 W: (900 + 8,400) / 10.
        (30, "30s", 930),
        # It meets 5 of 1,200 W, 3 of 1,000 W and 2 idle ones: (6,000 + 3,000 + 600) / 10.
        (-20, -20, 960),
        (120, "+2m", 300),
    ],
)
def test_a_clock_that_is_off_is_noticed_and_corrected(ahead, stated, unchecked):
    write_log(time=lambda at: iso(at + ahead))
    document = submit()
    assert (document.power.measured_watts, document.power.meters[0].likely_clock_offset) == (unchecked, ahead)
    assert (document.watts, unmet(document)["meter-clock"]) == (None, "not-shown")
    assert submit(clock_offset=stated).watts == 1140


def test_a_counters_clock_is_checked_too():
    write_log(watts=lambda at: 10**6 + sum(10 * load(each) for each in range(-200, at + 1, 10)), heading="Time,J")
    assert submit().watts == 1140
    write_run(result(started=START - 40))
    assert submit().power.meters[0].likely_clock_offset == 40


def test_each_log_has_its_own_zone_clock_and_interval():
    write_log(time=lambda at: local(BERLIN)(at + 7), name="a.csv")
    write_log(range(-50, 150, 2), lambda at: load(at) / 2000, lambda at: iso(at - 90), "Time,kW", "b.csv")
    assert submit(power=["a.csv", "b.csv"], time_zone="Europe/Berlin", clock_offset=[7, "-90s"]).watts == 1140 + 570


def test_power_and_energy_give_the_true_mean_of_any_load():
    rng = random.Random(18)
    for _ in range(100):
        interval, phase = rng.choice([1, 2, 5]), rng.random()
        start, end = rng.uniform(10, 20), rng.uniform(80, 140)
        times = [phase + interval * at for at in range(160 // interval)]
        watts = [rng.uniform(100, 900) for _ in times]
        inside = [each for time, each in zip(times, watts, strict=True) if start <= time - interval and time <= end]
        counter = [Reading(time, interval * sum(watts[: at + 1])) for at, time in enumerate(times)]
        for found in (
            average_of_power([*map(Reading, times, watts)], start, end),
            average_of_energy(counter, start, end),
        ):
            assert (found.watts, found.missing_seconds) == (pytest.approx(sum(inside) / len(inside)), 0)
