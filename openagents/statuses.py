"""What an HTTP method and status say of whether a request was carried out."""

from collections.abc import Container

SAFE_METHODS = ("GET", "HEAD", "OPTIONS")


def is_turned_away(status: int, headers: Container[str]) -> bool:
    """Whether an HTTP status says that the request was not carried out.

    Most server errors do not: a server can fail after it has acted, and a gateway can give up on one that still does.
    """
    if status == 503:
        return "retry-after" in headers
    return 400 <= status < 500 or status in (501, 505)
