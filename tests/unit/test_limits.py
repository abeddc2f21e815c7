"""Which limits apply, and when they reset."""

from datetime import UTC, date, datetime

import pytest

from turngate.billing.limits import budget, in_force
from turngate.contracts.config import TurnsConfig
from turngate.contracts.turns import WaitReason
from turngate.db.queries import limits
from turngate.rules.admission import wait_or_give_up


def test_a_limits_timer_ends_with_its_period():
    now, resets = datetime(2026, 12, 31, 23, 59, 58, tzinfo=UTC), datetime(2027, 1, 1, tzinfo=UTC)
    for period, first in (("day", now.date()), ("month", now.date().replace(day=1))):
        limit = limits.Limit("", "", "user", "", False, "cost", period, first, False, 0, 0, 0)
        assert (shortfall := budget(limit).short_by(1)).resets == resets
    assert (
        wait_or_give_up(WaitReason.BUDGET, "", now, now, shortfall, TurnsConfig()).until == resets
    )


def limit(name, *, is_for_each=False, by_admin=False, meter="cost"):
    return limits.Limit(
        name, "", "user", "ada", is_for_each, meter, "day", date.min, by_admin, 0, 0, 0
    )


@pytest.mark.parametrize(
    ("own", "for_each", "applying"),
    [
        ({}, {}, ["own"]),
        ({"by_admin": True}, {"by_admin": True}, ["own"]),
        ({}, {"by_admin": True}, ["own", "each"]),
        ({"meter": "tokens"}, {}, ["own", "each"]),
    ],
)
def test_a_users_own_limit_replaces_the_one_for_each_but_cannot_lift_the_admins(
    own, for_each, applying
):
    matching = [limit("own", **own), limit("each", is_for_each=True, **for_each)]
    assert [each.id for each in in_force(matching)] == applying
