"""Which of a server's users a session is for, beyond having their metadata."""

from collections.abc import Mapping

from openagents.journal.records import Boundary
from openagents.records import SessionInfo

IDENTIFYING_KEYS = {"tenant", "user", "user_id"}  # for a session that does not say which keys name its user


def admits_user(session: Boundary | SessionInfo, user: Mapping[str, str]) -> bool:
    """A user with fewer keys is somebody else: the 42 who has no tenant is not the 42 of a tenant."""
    keys = set(session.user_keys) or IDENTIFYING_KEYS.intersection(session.metadata or ())
    return not session.by_operator and user.keys() >= keys
