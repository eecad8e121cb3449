"""Dates as people and spreadsheets write them, with every way that each can be read."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from typing import get_args

from tokenbook.model.errors import InputError
from tokenbook.reconcile.hints import DateOrder, Days

ORDERS: tuple[DateOrder, ...] = get_args(DateOrder)
Readings = dict[DateOrder, Days]

_YEARS = range(2020, 2060)
_EXCEL_EPOCH = date(1899, 12, 30)
_MONTHS = "january february march april may june july august september october november december"
_WEEKDAY = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*\b[.,]?|\(\w\)|\w요일")
_TIME = re.compile(
    r"(?:t|,? (?:at )?)(?P<korean>오[전후] )?(?P<hour>\d\d?):(?P<minute>\d\d)(:\d\d([.,]\d+)?)? ?"
    r"(?P<half>[ap]m)? ?(?P<zone>z|utc|gmt|kst)? ?(?P<offset>[-+]\d\d(:?\d\d)?)?$"
)
_RANGE = re.compile(r" ?[~\u2013] ?| - | to ")


def date_readings(text: str, zone: tzinfo, is_utc_time: bool = False) -> Readings:
    """The provider's days that the text names, in each order of day, month and year that fits.

    With `is_utc_time` it must have a time of day, which is UTC's unless it says otherwise.
    """
    plain = " ".join(text.lower().removeprefix("'").split())
    ends = [_readings(part, zone, is_utc_time) for part in _RANGE.split(plain, maxsplit=1)]
    found = {
        order: days_between(ends[0][order], ends[-1][order])
        for order in ORDERS
        if all(order in end for end in ends) and ends[0][order][0] < ends[-1][order][1]
    }
    if not found:
        what, like = ("time", "2026-12-20 03:00:00 UTC") if is_utc_time else ("date", "2026-12-20")
        raise InputError(f"{text!r} is not a {what}. Write it like {like}.")
    return found


def is_date(text: str) -> bool:
    """Beyond doubt: Excel's serials and 20261201 may be amounts, and so may 2026.12."""
    return not re.fullmatch(r"\d*\.?\d*", text) and bool(_readings(text.lower(), UTC, False))


def days_between(start: Days, end: Days) -> Days:
    """Both are included, except that 1 December to 1 January is how invoices write December."""
    is_to_a_first = end[0].day == 1 and end[1].day == 2 and start[0] < end[0]
    return start[0], end[0] if is_to_a_first and start[0].day == 1 else end[1]


def with_year(text: str, since: date | None, until: date | None) -> str:
    """Korean Excel saves a date without its year. A period within one year supplies it."""
    if not re.fullmatch(r"\d\d?월 ?\d\d?일", text):
        return text
    if not (since and until and since.year == until.year):
        raise InputError(f"{text!r} has no year. Pass --since and --until, both in its year.")
    return f"{since.year}년 {text}"


def _readings(text: str, zone: tzinfo, is_utc_time: bool) -> Readings:
    text = _WEEKDAY.sub("", text).strip()
    clock = _TIME.search(text)
    found: Readings = {}
    for order in ORDERS:
        with suppress(ValueError, OverflowError):
            year, month, day = _parts(text[: clock.start()] if clock else text, order)
            first = date(year, month, 1 if day is None else day)
            if clock:
                first = _providers_day(first, clock, zone, is_utc_time)
            after = (first + timedelta(31)).replace(day=1) if day is None else first + timedelta(1)
            if year in _YEARS and (clock or not is_utc_time):
                found[order] = first, after
    return found


def _parts(text: str, order: DateOrder) -> tuple[int, int, int | None]:
    if serial := re.fullmatch(r"(\d{5})(\.\d+)?", text):
        day = _EXCEL_EPOCH + timedelta(int(serial[1]))
        return day.year, day.month, day.day
    if packed := re.fullmatch(r"(20\d\d)(\d\d)(\d\d)?", text):
        return int(packed[1]), int(packed[2]), int(packed[3]) if packed[3] else None
    words = re.findall(r"\d+|[^-\d/., 년월일]+", re.sub(r"(?<=\d)(st|nd|rd|th)\b( of)?", "", text))
    numbers = [word for word in words if word.isdecimal()]
    if len(words) not in (2, 3) or len(numbers) < len(words) - 1 or len(max(numbers, key=len)) > 4:
        raise ValueError(text)
    if len(words) == 2:
        # Without a full year, Dec-26 may be a month or a day.
        year, month = sorted(words, key=lambda word: not (word.isdecimal() and len(word) == 4))
        return int(year), _month(month), None
    if "년" in text or (words[0].isdecimal() and len(words[0]) == 4):
        order = "ymd"
    elif len(numbers) == 2:
        order = "dmy" if words[0].isdecimal() else "mdy"
    year, month, day_text = (words[order.index(letter)] for letter in "ymd")
    return int(year) + 2000 * (len(year) == 2), _month(month), int(day_text)


def _month(word: str) -> int:
    for number, name in enumerate(_MONTHS.split(), 1):
        if len(word) >= 3 and name.startswith(word):
            return number
    return int(word)


def _providers_day(day: date, clock: re.Match[str], zone: tzinfo, is_utc_time: bool) -> date:
    hour = int(clock["hour"])
    if half := clock["half"] or clock["korean"]:
        hour = hour % 12 + 12 * (half.strip() in ("pm", "오후"))
    moment = time(hour, int(clock["minute"]))
    # Midnight is how programs write a bare date, whatever zone they add to it.
    if not is_utc_time and (moment == time() or not (clock["zone"] or clock["offset"])):
        return day
    digits = (clock["offset"] or ("+09" if clock["zone"] == "kst" else "+00")).replace(":", "")
    offset = timedelta(hours=int(digits[:3]), minutes=int(digits[0] + (digits[3:] or "0")))
    return datetime.combine(day, moment, timezone(offset)).astimezone(zone).date()
