"""Power logs as meters, PDUs and spreadsheets save them. All are written here, and none is from a real device."""

import os
import random
import re
from datetime import UTC, datetime
from pathlib import Path

import pytest
from submitted_runs import START, iso, load, result, submit, write_log, write_run

from linproof import UsageError

SECONDS = range(-20, 130, 10)


@pytest.fixture(autouse=True)
def a_run(own_folder_and_no_job):
    write_run(result())


def log_text(heading, row, seconds=SECONDS):
    """In `row`, t is the time in UTC, unix and days are that as numbers, and w and kw are the power."""

    def values(at):
        moment, watts = datetime.fromtimestamp(START + at, UTC), load(at)
        times = {"t": moment, "iso": iso(at), "unix": int(START + at), "days": 25569 + (START + at) / 86400}
        return times | {"w": watts, "kw": watts / 1000, "kw_comma": f"{watts / 1000:.2f}".replace(".", ","), "at": at}

    return "".join(f"{line}\n" for line in (heading, *(row.format(**values(at)) for at in seconds)) if line)


def read(text, encoding=None, **options):
    Path("pdu.csv").write_bytes(text if isinstance(text, bytes) else text.encode(encoding or "utf-8"))
    return submit(encoding=encoding, **options)


APC = "Network Management Card AOS\tv6.8\n\nDate\tTime\tName\tContact\n03/04/2026\t12:00:00\tpdu1\t42\n\n"
UTC_ZONE = {"time_zone": "UTC"}
FORMS = {
    "rack PDU, newest first": (
        log_text(
            APC + "Date\tTime\tPwr.kW\tPwr Max.kW\tEnergy.kWh\tPh I.A",
            "{t:%m/%d/%Y\t%H:%M:%S}\t{kw}\t1.90\t512.3\t5.2",
            SECONDS[::-1],
        ),
        UTC_ZONE | {"date_order": "mdy"},
    ),
    "clamp meter": (
        log_text(
            '"CW12x"\n"File Type",0\n"OUTPUT DATE","OUTPUT TIME","START DATE","START TIME","ELAPSED TIME",V1,P,PF',
            "{t:%Y/%m/%d,%H:%M:%S},2026/03/04,09:00:00,{t:0:%M:%S},2.301E+02,{w:.4E},0.99",
        ),
        UTC_ZONE | {"unit": "W"},
    ),
    "German spreadsheet": (
        log_text("\ufeffsep=;\nDatum;Uhrzeit;Wirkleistung [kW];", "{t:%d.%m.%Y;%H:%M:%S};{kw_comma};").replace(
            "\n", "\r\n"
        ),
        UTC_ZONE,
    ),
    "Unicode text": (log_text("Time\tWatts", "{iso}\t{w}"), {"encoding": "utf-16"}),
    "Latin-1": (log_text("Zeit,Größe (W)", "{iso},{w}").encode("latin-1"), {}),
    "dashboard": (log_text('"Time","rack 1"', "{unix}000,{w} W").replace("1200 W", "1.2 kW"), {}),
    "row of units": (log_text("Time,Voltage,Load\n(UTC),(V),(kW)", "{t:%Y-%m-%d %H:%M:%S},230,{kw}"), {}),
    "thousands": (log_text("Time,Power (W)", '{iso},"{w:,.1f}"'), {}),
    "spaced thousands": (log_text("Time;Power (W)", "{iso};{w:,}").replace(",", "\u202f"), {}),
    "mark from another column": (log_text("Time;V;kW", "{iso};230.1;{kw:.3f}"), {}),
    "stated mark": (log_text("Time;W", "{iso};{w:,}").replace(",", "."), {"decimal": "comma"}),
    "no headings": (log_text("", "{unix},{w}"), {"unit": "W"}),
    "nanoseconds": (log_text("name,time,PowerConsumedWatts", "bmc,{unix}000000000,{w}"), {}),
    "milliwatts": (log_text("# ts,power_mW", "{unix}.0,{w}000"), {}),
    "spreadsheet's days": (log_text("Date,kW", "{days:.9f},{kw}"), UTC_ZONE),
    "date's output": (log_text("Time,W", "{t:%a %b %d %H:%M:%S UTC %Y},{w}"), {}),
    "twelve hours": (log_text("Time,W", '"{t:%b %d, %Y %I:%M:%S %p}",{w}').replace("AM", "PM"), {"time_zone": "+12"}),
    "short year": (log_text("Time,W", "{t:%y/%m/%d %H:%M:%S},{w}"), UTC_ZONE | {"date_order": "ymd"}),
    "day that settles the order": (
        log_text("Time,W\n28/02/2026 10:00:00,300", "{t:%d/%m/%Y %H:%M:%S},{w}"),
        UTC_ZONE,
    ),
    "start and end": (log_text("Start,End,Mean W", "{t:%Y-%m-%d 09:%M:%S}Z,{iso},{w}"), {}),
    "comments and a total": (log_text("Time,W", "{iso},{w}\n# ok") + "Total,12900\n2026-03-04T10:0", {}),
    "joined exports": (
        log_text("Time,W", "{iso},{w}", SECONDS[:9]) + log_text("\ufeffTime,W", "{iso},{w}", SECONDS[6:]),
        {},
    ),
    "outlets": (log_text("Time,Out 1 (W),Out 2 (W),Total (W)", "{iso},{w},0,{w}"), {"column": "out * (w)"}),
    "by number": (log_text("Time,A,B", "{iso},7,{w}"), {"column": 3, "unit": "W"}),
    "date at midnight": (log_text("Date,Time,W", "{t:%Y-%m-%d 00:00:00,%H:%M:%S},{w}"), UTC_ZONE),
    "out of order": (log_text("Time,W", "{iso},{w}", random.Random(1).sample(SECONDS, len(SECONDS))), {}),
    "rack J": (log_text("Time,Power (W) of rack J", "{iso},{w}"), {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_figure(form):
    text, options = FORMS[form]
    assert read(text, **options).watts == pytest.approx(1140)


def test_a_column_of_milliseconds_tells_readings_apart():
    text = log_text("Time,Millisecond,W", "{iso},0,1000\n{iso},500,2000", range(-2, 102))
    assert read(text).watts == 1500


def test_rows_of_several_meters_are_added_up_and_never_averaged():
    for heading, second in (("Time,PDU,W", "{iso}"), ("Time,Where,W", "{t:%Y-%m-%dT%H:%M:%S}.0001Z")):
        text = log_text(heading, "{iso},left,{w}\n" + second + ",right,500")
        with pytest.raises(UsageError, match="seems to name 2 meters"):
            read(text)
        document = read(text, meter_column=heading.split(",")[1])
        assert document.watts == pytest.approx(1640)
        assert [each.name for each in document.power.meters] == ["left W", "right W"]


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (log_text("Time,W", "{t:%d/%m/%Y %H:%M:%S}Z,{w}"), {}, r"line 2: .*4 March 2026 \(dmy\) or 3 April 2026 \(mdy"),
        (log_text("Time,W", "{t:28/%m/%Y %H:%M:%S}Z,{w}"), {"date_order": "mdy"}, "not in the order mdy"),
        (log_text("Time,Power", "{iso},{w}"), {}, "'Power' names no clear unit"),
        (log_text("Time,power_mw", "{iso},{w}"), {}, "names no clear unit"),
        (log_text("Time,W", "{iso},{w}"), {"unit": "kW"}, "is not in kW"),
        (log_text("Time,A (W),B (W)", "{iso},{w},{w}"), {}, r"Several columns may be the power: 'A \(W\)', 'B"),
        (log_text("Time,A (W),B (W)", "{iso},{w},N/A"), {}, "Several columns"),
        (log_text("Time,Power (kVA),Amps", "{iso},{kw},5"), {}, "No column is headed as a mean power"),
        (log_text("Time,Power (W)", "{iso},{w} VA"), {}, "line 2: '300 VA' is not a real power"),
        (log_text("Time,W,Wh", "{iso},{w},5"), {"column": "W*"}, "count the same load twice"),
        (log_text("Time,W", "{iso},{w}"), {"column": "kW"}, "No log has a column 'kW'. pdu.csv has 'Time', 'W'"),
        (log_text("Time;W", "{iso};{w:,}"), {}, "line 5: The mark in '1,200' may separate either"),
        (log_text("Time;W", "{iso};{w}.5") + f"{iso(200)};3,5", {}, "line 17: '3,5' does not have the decimal mark"),
        (log_text("Time,kW", "{iso},{kw_comma}"), {}, "line 2: It has 3 cells, and the table has 2 columns"),
        (log_text("Time,W", "{t:%Y-%m-%d %H:%M}Z,{w}"), {}, "It has the time of line .*, and another value"),
        (log_text("Time,W", "{t:%H:%M:%S},{w}"), {}, "has a date, a time of day and a number"),
        (log_text("Date,W", "{t:%Y-%m-%d},{w}"), {}, "no date together with a time of day"),
        (log_text("Time,W", "{iso},{w}") + log_text("Time,kW", "{iso},{kw}"), {}, "line 17: .* other headings"),
        (log_text("timestamp, power.draw [W]", "{iso}, {w} W"), {}, "power of GPUs or CPUs alone"),
        (log_text("Time,GPU 0 power (W)", "{iso},{w}"), {}, "power of GPUs or CPUs alone"),
        (log_text("Time,W", "{iso},{w}").encode("utf-16"), {}, "UTF-16, add encoding utf-16"),
        (log_text("Time,W", "{iso},{w}", [*SECONDS, *range(-17, 130, 10)]), {}, "line 17: It goes over a time"),
        (log_text("Time,Strip,W", "{unix},1,{w}\n{unix}.5,2,{w}"), {}, "'Strip' seems to name 2 meters"),
        ("", {}, "It is empty"),
    ],
    ids=lambda value: "" if not isinstance(value, str) or "\n" in value else value,
)
def test_what_is_ambiguous_or_wrong_is_refused_with_its_cause(text, options, words):
    with pytest.raises(UsageError, match=words) as raised:
        read(text, **options)
    assert raised.value.findings[0].fix


def test_a_log_counts_once():
    write_log(), write_log(name="copy.csv")
    for second, words in (("./pdu.csv", "named twice"), ("copy.csv", "a copy of pdu.csv")):
        with pytest.raises(UsageError, match=words):
            submit(power=["pdu.csv", second])


def test_a_log_past_the_limit_is_refused():
    os.truncate(write_log(), 65 << 20)
    with pytest.raises(UsageError, match="64 MiB"):
        submit()


def test_a_damaged_log_is_read_or_refused_but_never_crashes():
    rng, outcomes = random.Random(18), set()
    odd = ["", "0", "-1", "99", "9" * 30, "9" * 5000, "1e999", "nan", "\u0663", "\u00b2", '"', ",", ";", ":", "\n", "."]
    for _ in range(250):
        text, options = rng.choice([each for each in FORMS.values() if isinstance(each[0], str)])
        pieces = re.findall(r"\d+|\w+|\W", text)
        for _ in range(rng.randint(1, 3)):
            pieces[rng.randrange(len(pieces))] = rng.choice(odd)
        try:
            outcomes.add(read("".join(pieces), **options).power.verdict)
        except UsageError:
            outcomes.add("refused")
    assert outcomes >= {"passed", "failed", "refused"}


def test_a_last_number_that_was_cut_short_does_not_lower_the_power():
    whole = log_text("Time,Power (W)", "{iso},{w}", range(-20, 101, 5))
    assert read(whole.rstrip()).watts == pytest.approx(1140)
    without_the_row = read(whole[: whole.rstrip().rindex("\n") + 1])
    for cut in (2, 3):
        assert read(whole[:-cut]).power == without_the_row.power
