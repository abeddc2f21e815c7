"""A cron line in a time zone, with the meaning that Debian's cron gives it."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import islice, pairwise, takewhile
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from ..contracts.errors import Invalid

_SHORT_FORMS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
_FORM = "five fields (minute, hour, day of month, month, day of week), such as `0 9 * * MON-FRI`"
# Enough for each minute of two hours, or each hour of two days.
_TIMES_CHECKED = 125


class Calendar(NamedTuple):
    """The times that match all five sets. Sunday is 0."""

    minutes: set[int]
    hours: set[int]
    days: set[int]
    months: set[int]
    weekdays: set[int]


@cache
def _zones() -> set[str]:
    return available_timezones() - {"localtime", "Factory"}


class Cron(NamedTuple):
    line: str
    time_zone: str

    def _parsed(self, start: datetime) -> CronSim:
        line = _SHORT_FORMS.get(self.line, self.line)
        return CronSim(line, start.astimezone(ZoneInfo(self.time_zone)))

    def times_after(self, start: datetime) -> Iterator[datetime]:
        times = (time.astimezone(UTC) for time in self._parsed(start))
        # In an hour that the clocks repeat, the first of these may be past.
        return (time for time in times if time > start)

    def next_after(self, start: datetime) -> datetime:
        return next(self.times_after(start))

    def latest(self, since: datetime, now: datetime) -> datetime | None:
        """Its last time after `since`, up to now."""
        # The search is forwards, from ever further back, so that it agrees with `next_after`.
        span = timedelta(minutes=1)
        while True:
            start = max(since, now - span)
            if times := list(takewhile(lambda time: time <= now, self.times_after(start))):
                return times[-1]
            if start == since:
                return None
            span *= 4

    def is_repeat(self, time: datetime) -> bool:
        """Whether the clocks show this time for the second time, and the line has had its turn."""
        is_second = time.astimezone(ZoneInfo(self.time_zone)).fold
        return bool(is_second) and self.next_after(time - timedelta(seconds=1)) != time

    def calendars(self) -> list[Calendar]:
        """Where a line restricts both kinds of day, either will do, which takes two calendars."""
        parsed = self._parsed(datetime(2000, 1, 1, tzinfo=UTC))
        weekdays = {day % 7 for day in parsed.weekdays if isinstance(day, int)}
        both = Calendar(parsed.minutes, parsed.hours, parsed.days, parsed.months, weekdays)
        if parsed.day_and:
            return [both]
        return [both._replace(days=set(range(1, 32))), both._replace(weekdays=set(range(7)))]

    def check(self, now: datetime, least_seconds: float) -> None:
        if self.time_zone not in _zones():
            problem = f"{self.time_zone!r} is not an IANA time zone, such as `Europe/Lisbon`"
            raise Invalid("time_zone", problem)
        if self.line not in _SHORT_FORMS and len(self.line.split()) != 5:
            raise Invalid("cron", f"{self.line!r} does not have {_FORM}")
        try:
            parsed = self._parsed(now)
        except CronSimError as error:
            raise Invalid("cron", f"{self.line!r} has a {str(error).lower()}") from None
        if min(parsed.days) < 0 or any(isinstance(day, tuple) for day in parsed.weekdays):
            raise Invalid("cron", f"{self.line!r} has `L` or `#`, which Temporal cannot schedule")
        soon = takewhile(lambda time: time < now + timedelta(days=800), self.times_after(now))
        if not next(self.times_after(now), None):
            raise Invalid("cron", f"{self.line!r} never comes")
        gaps = (later - time for time, later in pairwise(islice(soon, _TIMES_CHECKED)))
        if any(gap.total_seconds() < least_seconds for gap in gaps):
            raise Invalid("cron", f"{self.line!r} fires more often than every {least_seconds:g} s")
