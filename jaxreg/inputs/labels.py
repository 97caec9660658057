"""One key for the spellings of a level: a date or duration in any unit, and a number in either precision."""

import datetime
import re
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np

_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[T ][\d:]+(?P<fraction>\.\d+)?(?:[+-][\d:]+)?)?")
_CLOCK = re.compile(r"(?:(?P<days>-?\d+) days?,? \+?)?(?P<hours>\d+):(?P<minutes>\d\d):(?P<seconds>[\d.]+)")
_COUNT = re.compile(r"(?P<count>-?\d+) (?P<unit>\w+)")
_YEAR_FIRST = re.compile(r"0000(\D.*)?")
_ZEROS = str.maketrans("123456789", "0" * 9)
_SECONDS = {
    "weeks": Fraction(7 * 86400),
    "days": Fraction(86400),
    "hours": Fraction(3600),
    "minutes": Fraction(60),
    "seconds": Fraction(1),
    "milliseconds": Fraction(1, 10**3),
    "microseconds": Fraction(1, 10**6),
    "nanoseconds": Fraction(1, 10**9),
}


def places_among(own: Sequence[Any], levels: Sequence[Any]) -> list[int]:
    """The position of each of `own` among `levels`, in any spelling; -2 where it is absent."""
    by_label = {level: i for i, level in enumerate(levels)}
    found = [by_label.get(level, -2) for level in own]
    if -2 not in found:
        return found
    taken = set(found)
    by_key = {level_key(level): i for i, level in enumerate(levels) if i not in taken}
    return [by_key.get(level_key(level), -2) if i < 0 else i for i, level in zip(found, own, strict=True)]


def level_key(level: Any) -> Any:
    """Equal for levels that mean the same. Dates and durations are text, as NumPy or Python print them."""
    if isinstance(level, float) and level % 1 and abs(level) < np.inf:
        single = np.float32(level)
        return float(str(single)) if float(single) == level else level
    if isinstance(level, str):
        with suppress(ValueError, OverflowError):  # Text that only looks like a time is its own key.
            return _time_key(level)
    return level


def check_chronological(levels: Sequence[Any], kind: str) -> None:
    """Text sorts as time does only if it starts with the year, and all of it is laid out alike."""
    if kind == "dates" or not levels or not isinstance(levels[0], str):
        return
    layout = levels[0].translate(_ZEROS)
    for level in levels:
        if not _YEAR_FIRST.fullmatch(layout) or level.translate(_ZEROS) != layout:
            raise ValueError(
                f"times holds text whose order is unclear, such as {level!r}. Convert it to dates or numbers."
            )


def _time_key(text: str) -> Any:
    if date := _DATE.fullmatch(text):
        moment = datetime.datetime.fromisoformat(text)
        in_utc = moment.replace(tzinfo=None) - (moment.utcoffset() or datetime.timedelta())
        # Python keeps microseconds only, so the fraction of a second is read apart.
        return in_utc.replace(microsecond=0), Fraction(date["fraction"] or 0)
    if clock := _CLOCK.fullmatch(text):
        parts = clock.groupdict(default="0")
        return "seconds", sum(Fraction(count) * _SECONDS[unit] for unit, count in parts.items())
    if (count := _COUNT.fullmatch(text)) and count["unit"] in _SECONDS:
        return "seconds", int(count["count"]) * _SECONDS[count["unit"]]
    return text
