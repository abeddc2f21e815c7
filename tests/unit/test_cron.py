"""Cron lines, also on the days when the clocks change."""

from datetime import UTC, datetime, timedelta
from itertools import takewhile

from hypothesis import given
from hypothesis import strategies as st

from turngate.rules.cron import Cron

# In New York, 2:00 to 3:00 is skipped on the first of these days, and 1:00 to 2:00 repeated on the second.
SPRING, AUTUMN = datetime(2027, 3, 14, tzinfo=UTC), datetime(2027, 11, 7, tzinfo=UTC)


def test_a_daily_time_comes_once_on_a_day_that_skips_or_repeats_it():
    assert Cron("30 2 * * *", "America/New_York").next_after(SPRING) == SPRING.replace(hour=7)
    daily, first = Cron("30 1 * * *", "America/New_York"), AUTUMN.replace(hour=5, minute=30)
    assert (daily.next_after(AUTUMN), daily.is_repeat(first)) == (first, False)
    assert daily.next_after(first + timedelta(minutes=40)) == first + timedelta(hours=25)
    assert daily.is_repeat(first + timedelta(hours=1))
    assert not Cron("30 * * * *", "America/New_York").is_repeat(first + timedelta(hours=1))


@given(
    st.sampled_from(["30 1 * * *", "30 2 * * *", "*/20 * * * *", "0 9 13 * FRI"]),
    st.sampled_from([SPRING, AUTUMN]),
    st.integers(-30_000, 600),
    st.integers(0, 600),
)
def test_the_latest_time_is_the_last_of_those_that_have_come(line, day, since, now):
    cron = Cron(line, "America/New_York")
    since, now = day + timedelta(minutes=since), day + timedelta(minutes=now)
    come = list(takewhile(lambda time: time <= now, cron.times_after(since)))
    assert cron.latest(since, now) == (come[-1] if come else None)
