"""The times at which a schedule's runs start, as Unix seconds."""

from collections import deque
from collections.abc import Iterator
from datetime import datetime
from difflib import get_close_matches
from itertools import takewhile
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from openagents.config.models import ScheduleConfig
from openagents.errors import ConfigError


def slots_after(schedule: ScheduleConfig, moment: float) -> Iterator[float]:
    """The slots of one of a config's `schedules` that come after `moment`, all in Unix seconds."""
    # Instants are compared, since in an hour that the clocks repeat, a later time of day may be in the past.
    from cronsim import CronSim

    for local in CronSim(schedule.cron, datetime.fromtimestamp(moment, ZoneInfo(schedule.timezone))):
        if local.timestamp() > moment:
            moment = local.timestamp()
            yield moment


def latest_slot(schedule: ScheduleConfig, after: float, until: float) -> float | None:
    """It looks back ever further, so that a long outage does not mean counting every slot in it."""
    span = 1.0
    while True:
        start = max(after, until - span)
        passed = deque(takewhile(lambda slot: slot <= until, slots_after(schedule, start)), maxlen=1)
        if passed or start == after:
            return passed[0] if passed else None
        span *= 8


def check_timezone(name: str) -> None:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        advice = 'Give an IANA name, such as "Europe/Oslo" or "UTC".'
        for nearest in get_close_matches(name[:100], [zone for zone in available_timezones() if "/" in zone], 1):
            advice += f' Did you mean "{nearest}"?'
        raise ConfigError(f"there is no time zone {name!r:.100}. {advice}") from None


def check_cron(expression: str) -> None:
    from cronsim import CronSim, CronSimError

    advice = 'Give the minute, hour, day, month and weekday, as in "0 9 * * 1-5".'
    try:
        first = next(CronSim(expression, datetime.now()), None)
    except CronSimError as fault:
        raise ConfigError(f"{expression!r:.100} is no cron expression: {str(fault).lower()}. {advice}") from None
    if first is None:
        raise ConfigError(f"{expression!r:.100} matches no date. {advice}")
