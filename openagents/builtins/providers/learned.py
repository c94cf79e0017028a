"""What servers have taught this process. It outlives providers, since one may be built for a single run."""

import hashlib
import weakref
from collections.abc import Iterable
from functools import lru_cache

import httpx

MAX_MODELS = 1024
MAX_FACTS = 256  # of each kind, for one model


class Learned:
    """What is known of one model at one address. Any thread may read it or replace a field."""

    def __init__(self) -> None:
        self.transport: weakref.ref[httpx.AsyncBaseTransport] | None = None
        self.is_llama_cpp = False
        self.refused: frozenset[str] = frozenset()  # the names of fields, and fingerprints of output schemas
        self.needs_responses: frozenset[str] = frozenset()  # fingerprints of settings


def learned_about(origin: str, api_version: str, transport: httpx.AsyncBaseTransport | None) -> Learned:
    """A transport of the user's own may lead anywhere, so it counts as another server."""
    learned = _entry(origin, api_version, id(transport))
    if transport is not None and (learned.transport is None or learned.transport() is not transport):
        vars(learned).update(vars(Learned()), transport=weakref.ref(transport))  # an id can be used again
    return learned


@lru_cache(MAX_MODELS)
def _entry(origin: str, api_version: str, transport_id: int) -> Learned:
    return Learned()


def with_facts(known: frozenset[str], new: Iterable[str]) -> frozenset[str]:
    """A full set starts again, which costs only the requests that teach it anew."""
    return known.union(new) if len(known) < MAX_FACTS else frozenset(new)


def fingerprint(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
