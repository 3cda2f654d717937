"""The dates and times in a power log, as Unix times. What could mean two moments is refused."""

import calendar
import re
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta, tzinfo
from functools import lru_cache
from itertools import groupby, pairwise
from typing import NamedTuple

from linproof.core.errors import bad_usage
from linproof.submission.options import LogOptions, fixed_zone

CLOCK = re.compile(
    r"(?:T|(?<![0-9:]))([0-9]{1,2}):([0-5][0-9])(?::([0-5][0-9](?:[.,][0-9]{1,9})?))?(?![0-9:])"
    r"(?: ?([AaPp])\.?[Mm]\b\.?)?"
    r" ?((?:UTC|GMT)? ?[+-][0-9]{1,2}(?::?[0-9]{2})?\b|[A-Z]{1,5}\b)?"
)
_NUMERIC_DATE = re.compile(r"([0-9]{1,4})([-/.]) ?([0-9]{1,2})\2 ?([0-9]{1,4})|(20[0-9]{2})([01][0-9])([0-3][0-9])")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ", re.IGNORECASE)
_PLAIN_NUMBER = re.compile(r"[0-9]{5,19}(?:[.,][0-9]{1,15})?(?:[Ee]\+?[0-9]{1,2})?")
# A number is a time only from 2001 to 2096: in Unix seconds or their thousandths, or in a spreadsheet's days.
_UNIX_SECONDS, _SPREADSHEET_DAYS = (1e9, 4e9), (37_000, 71_000)
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
_ORDERS = {"dmy": (2, 1, 0), "mdy": (2, 0, 1), "ymd": (0, 1, 2)}


class Stamp(NamedTuple):
    """A time as it is written."""

    # The date in each order of day, month and year that gives one.
    dates: dict[str, date]
    # The seconds since midnight, or None if there is only a date.
    seconds: float | None
    zone: str = ""


def _date(year: int, month: int, day: int) -> date | None:
    year += 2000 * (year < 100)
    is_real = 1970 < year < 2200 and 1 <= month <= 12 and 1 <= day <= calendar.monthrange(year, month)[1]
    return date(year, month, day) if is_real else None


def _in_any_order(day: date | None) -> dict[str, date]:
    return dict.fromkeys(_ORDERS, day) if day else {}


@lru_cache(maxsize=1024)
def _dates(text: str) -> dict[str, date]:
    text = _WEEKDAY.sub("", text.strip(" ,_'"))
    if match := _NUMERIC_DATE.fullmatch(text):
        parts = [int(each) for each in match.groups() if each and each.isdigit()]
        if parts[0] > 99:
            return _in_any_order(_date(*parts))
        dates = {order: day for order, at in _ORDERS.items() if (day := _date(*(parts[each] for each in at)))}
        # No country writes the month first with points.
        return _in_any_order(dates.get("dmy")) if match[2] == "." and parts[2] > 99 else dates
    words = re.findall(r"[a-z]+|[0-9]+", text.lower()) if len(text) < 40 else []
    numbers, names = [int(each) for each in words if each.isdigit()], [each[:3] for each in words if each.isalpha()]
    if len(numbers) != 2 or len(names) != 1 or names[0] not in _MONTHS:
        return {}
    return _in_any_order(_date(numbers[numbers[0] < 100], _MONTHS.index(names[0]) + 1, numbers[numbers[0] >= 100]))


def _stamp_at(moment: datetime, zone: str) -> Stamp:
    midnight = moment.replace(hour=0, minute=0, second=0, microsecond=0)
    return Stamp(_in_any_order(moment.date()), round((moment - midnight).total_seconds(), 3), zone)


def numeric_stamp(text: str) -> Stamp | None:
    """Read a Unix time, in seconds down to nanoseconds, or a spreadsheet's count of days."""
    number = float(text.replace(",", ".")) if _PLAIN_NUMBER.fullmatch(text) else 0.0
    if _SPREADSHEET_DAYS[0] < number < _SPREADSHEET_DAYS[1]:
        return _stamp_at(_SPREADSHEET_EPOCH + timedelta(days=number), "")
    for seconds in (number / 1000**power for power in range(4)):
        if _UNIX_SECONDS[0] < seconds < _UNIX_SECONDS[1]:
            return _stamp_at(datetime.fromtimestamp(seconds, UTC), "UTC")
    return None


def written_stamp(text: str) -> Stamp | None:
    """Read a date, with or without a time of day."""
    if not (clock := CLOCK.search(text)):
        return Stamp(dates, None) if (dates := _dates(text)) else None
    hour, dates = int(clock[1]), _dates(f"{text[: clock.start()]} {text[clock.end() :]}")
    if not dates or hour > (12 if clock[4] else 24):
        return None
    if clock[4]:
        hour = hour % 12 + 12 * (clock[4] in "Pp")
    seconds = 3600 * hour + 60 * int(clock[2]) + float((clock[3] or "0").replace(",", "."))
    return Stamp(dates, seconds, (clock[5] or "").strip())


def date_order(stamps: Sequence[tuple[int, Stamp]], log: LogOptions) -> str:
    """Return the order of day, month and year. `stamps` has each time with its line."""
    orders = [log.date_order] if log.date_order else list(_ORDERS)
    for line, stamp in stamps:
        if not (orders := [order for order in orders if order in stamp.dates]):
            evidence = f"Its date is not in the order {log.date_order or 'of the lines above'}."
            raise bad_usage(f"{log.file}, line {line}", evidence, "Check --date-order, or write dates as 2026-03-04.")
    for line, stamp in stamps:
        if len({stamp.dates[order] for order in orders}) > 1:
            dates = " or ".join(f"{stamp.dates[order]:%d %B %Y} ({order})".lstrip("0") for order in orders)
            fix = f"Say which, such as with --date-order {orders[0]}."
            raise bad_usage(f"{log.file}, line {line}", f"Its date may be {dates}.", fix)
    return orders[0]


def _moments(local: datetime, written: str, default: tzinfo | None, subject: str) -> tuple[float, ...]:
    """Return the Unix times that a local time may be. It is two in the hour that repeats when summer time ends."""
    if fixed := fixed_zone(written):
        return (local.replace(tzinfo=fixed).timestamp(),)
    if default is None:
        evidence = f"Its zone {written} names no fixed offset." if written else "Its time names no zone."
        raise bad_usage(subject, evidence, "Add the zone of the meter's clock, as in --time-zone Europe/Berlin.")
    early, late = (local.replace(tzinfo=default, fold=fold) for fold in (0, 1))
    if early.timestamp() > late.timestamp():
        evidence = f"{local} does not exist in {default}, so the meter's clock ignores summer time."
        raise bad_usage(subject, evidence, "Give its fixed offset, as in --time-zone +01:00.")
    named = [each for each in (early, late) if not written or each.tzname() == written]
    if not named:
        fix = "Give --time-zone a zone that has this abbreviation, such as Europe/Berlin for CEST."
        raise bad_usage(subject, f"Its time is in {written}, and {default} is then in {early.tzname()}.", fix)
    return tuple(dict.fromkeys(each.timestamp() for each in named))


def _in_repeated_hour(pairs: Sequence[tuple[float, ...]], *, is_first: bool, is_last: bool) -> list[float] | None:
    """Choose between the two meanings of times that follow each other. The clock shows where it was put back."""
    back = [at + 1 for at, (earlier, later) in enumerate(pairwise(pairs)) if later[0] < earlier[0]]
    if len(back) > 1 or (not back and is_first == is_last):
        return None
    change = back[0] if back else 0 if is_first else len(pairs)
    return [pair[at >= change] for at, pair in enumerate(pairs)]


def unix_times(stamps: Sequence[tuple[int, Stamp]], order: str, log: LogOptions) -> list[float]:
    """Return the times of one meter's rows by the run's clock. The rows may begin with the oldest or the newest."""
    rows = []
    for line, stamp in stamps:
        local = datetime.combine(stamp.dates[order], datetime.min.time()) + timedelta(seconds=stamp.seconds or 0)
        rows.append((line, _moments(local, stamp.zone, log.time_zone, f"{log.file}, line {line}")))
    step = -1 if sum((later < earlier) - (later > earlier) for (_, earlier), (_, later) in pairwise(rows)) > 0 else 1
    times: list[float] = []
    for count, group in groupby(rows[::step], lambda row: len(row[1])):
        lines, moments = zip(*group, strict=True)
        if count == 1:
            times += (moment for [moment] in moments)
        elif chosen := _in_repeated_hour(moments, is_first=not times, is_last=len(times) + len(lines) == len(rows)):
            times += chosen
        else:
            evidence = f"Its time occurs twice in {log.time_zone}, and the log does not show the clock being put back."
            fix = "Give the offset that the meter's clock had during the run, as in --time-zone +02:00."
            raise bad_usage(f"{log.file}, line {lines[0]}", evidence, fix)
    return [time - (log.clock_offset or 0) for time in times[::step]]
