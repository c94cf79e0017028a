"""The clock and the calendar."""

from datetime import UTC, datetime, timedelta
from difflib import get_close_matches
from typing import Annotated, Any
from zoneinfo import ZoneInfo, available_timezones

from pydantic import Field

from openagents import ToolError, tool

Short = Annotated[str, Field(max_length=100)]


@tool(idempotent=True, read_only=True)
def current_time(timezone: Short = "UTC") -> dict[str, Any]:
    """Get the date, time and weekday now.

    Args:
        timezone: An IANA name, such as "Asia/Shanghai" or "America/New_York".
    """
    try:
        now = datetime.now(UTC if timezone.upper() == "UTC" else ZoneInfo(timezone))
    except (KeyError, ValueError, OSError) as error:
        example = [*get_close_matches(timezone.title(), available_timezones(), n=1), "Europe/Paris"][0]
        raise ToolError(f'Unknown timezone "{timezone}". Give an IANA name, such as "{example}".') from error
    return {
        "time": now.isoformat(timespec="seconds"),
        "weekday": now.strftime("%A"),
        "timezone": timezone,
        "unix": int(now.timestamp()),
    }


@tool(idempotent=True, read_only=True)
def date_diff(start: Short, end: Short) -> dict[str, float]:
    """Get the time from start to end, as a total in each of days, hours and seconds. Negative if end is earlier.

    Args:
        start: An ISO 8601 date or time, such as "2030-01-31" or "2030-01-31T09:00:00+08:00".
        end: In the same form as start.
    """
    first, last = _moment("start", start), _moment("end", end)
    if (first.tzinfo is None) != (last.tzinfo is None):
        raise ToolError("Only one of start and end has a UTC offset. Give one to both, or to neither.")
    totals = {unit: (last - first) / timedelta(**{unit: 1}) for unit in ("days", "hours", "seconds")}
    return {unit: int(total) if total.is_integer() else round(total, 6) for unit, total in totals.items()}


def _moment(name: str, text: str) -> datetime:
    try:
        return datetime.fromisoformat(text.strip())
    except ValueError as error:
        raise ToolError(f'{name}: "{text}" is not a valid ISO 8601 date. Write it like 2030-01-31.') from error
