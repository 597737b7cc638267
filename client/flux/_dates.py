"""Moments as people type them: an offset from now, or a day, a time of day, or both."""

import re
from datetime import date, datetime, time, timedelta

from flux_common.formats.units import parse_fsd

_UNITS = {"second": 1, "sec": 1, "minute": 60, "min": 60, "hour": 3600, "day": 86400}
_UNITS["week"] = 7 * _UNITS["day"]
_OFFSET = re.compile(rf"(?:in )?(\d+(?:\.\d+)?|an?) ?({'|'.join(_UNITS)})s?( ago)?")
_CLOCK = re.compile(
    r"(?:^| )(?:at )?(?:(?P<word>noon|midnight)|(?=\d+(?::| ?[ap]m))"
    r"(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d))?)? ?(?P<half>[ap]m)?)(?: |$)"
)
_NEARBY = {"": 0, "today": 0, "yesterday": -1, "tomorrow": 1, "last week": -7, "next week": 7}
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DATES = ("%Y-%m-%d", "%m/%d/%Y", "%b %d %Y", "%B %d %Y", "%d %b %Y", "%d %B %Y")


def parse(text: str, now: datetime | None) -> datetime:
    """In the local time zone, unless the text names one. A day with no time is its start."""
    try:
        return _parse(" ".join(text.lower().replace(",", " ").split()), now or datetime.now())
    except (ValueError, OverflowError):
        examples = "-6h, +30m, yesterday, 3pm or 2030-06-21 14:30"
        raise ValueError(f"{text!r} is not a date or time, such as {examples}") from None


def _parse(text: str, now: datetime) -> datetime:
    now = now.astimezone()
    if text == "now":
        return now
    if text.startswith(("+", "-")):
        return now + timedelta(seconds=parse_fsd(text[1:])) * (-1 if text[0] == "-" else 1)
    if offset := _OFFSET.fullmatch(text):
        count = 1.0 if offset[1].isalpha() else float(offset[1])
        return now + timedelta(seconds=count * _UNITS[offset[2]] * (-1 if offset[3] else 1))
    if re.fullmatch(r"\d{9,}(\.\d*)?", text):
        return datetime.fromtimestamp(float(text)).astimezone()
    if re.match(r"\d{4}-\d\d-\d\d(t|.*(z|[-+]\d\d:\d\d)$)", text):
        return datetime.fromisoformat(text.upper().replace("Z", "+00:00")).astimezone()
    if not text:
        raise ValueError(text)
    clock = _CLOCK.search(text)
    day = _day(_CLOCK.sub(" ", text, count=1).strip(), now.date())
    return datetime.combine(day, _time_of_day(clock) if clock else time()).astimezone()


def _time_of_day(clock: re.Match[str]) -> time:
    if clock["word"]:
        return time(12 if clock["word"] == "noon" else 0)
    hour = int(clock["hour"])
    if clock["half"]:
        if hour > 12:
            raise ValueError(hour)
        hour = hour % 12 + 12 * (clock["half"] == "pm")
    return time(hour, int(clock["minute"] or 0), int(clock["second"] or 0))


def _day(text: str, today: date) -> date:
    if text in _NEARBY:
        return today + timedelta(_NEARBY[text])
    direction, _, name = text.rpartition(" ")
    for number, weekday in enumerate(_WEEKDAYS):
        if name in (weekday, weekday[:3]) and direction in ("", "next", "last"):
            step = -1 if direction == "last" else 1
            return today + step * timedelta(step * (number - today.weekday()) % 7 or 7)
    for pattern in _DATES:
        for dated in (text, f"{text} {today.year}"):
            try:
                return datetime.strptime(dated, pattern).date()
            except ValueError:
                continue
    raise ValueError(text)
