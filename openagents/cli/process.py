"""What a command changes in a process of its own. The library leaves its host's process as it finds it."""

import asyncio
import atexit
import gc
import socket
from itertools import compress
from types import AsyncGeneratorType, CoroutineType, GeneratorType

# By Python's own thresholds, what the runs in flight hold is searched for garbage again and again. But a finished run
# keeps its files in memory until the next search, so these let only about forty runs end between two.
THRESHOLDS = (6_000, 5, 3)
ONE_TURN_THRESHOLD = 100_000  # a start makes fewer objects than this
FRAMES = {GeneratorType: "gi_frame", CoroutineType: "cr_frame", AsyncGeneratorType: "ag_frame"}
ONLY_WARN = (asyncio.Future, asyncio.AbstractEventLoop, asyncio.Transport, socket.socket)  # as they are finalized


def tune_collector() -> None:
    """Call it before any plugin is imported: what exists by now is not searched for garbage again."""
    gc.freeze()
    gc.set_threshold(*THRESHOLDS)
    atexit.register(_spare_the_last_collections)


def tune_for_one_turn() -> None:
    """For a process whose start may be most of its work. Call it after `tune_collector`, and before any plugin."""
    gc.set_threshold(ONE_TURN_THRESHOLD)
    gc.callbacks.append(lambda *_: gc.set_threshold(*THRESHOLDS))  # a turn that gets that far is a long one

    from openagents.builtins.providers.routes import start_quickly

    start_quickly()
    gc.freeze()


def _spare_the_last_collections() -> None:
    """They take a tenth of a second, and matter only to something like a file that a plugin has left open."""
    objects = gc.get_objects()
    kinds = [*map(type, objects)]
    finalized = {kind for kind in {*kinds} if hasattr(kind, "__del__") and not issubclass(kind, ONLY_WARN)}
    if all(map(_is_finished, compress(objects, map(finalized.__contains__, kinds)))):
        gc.freeze()
    else:
        gc.unfreeze()  # or what is frozen, such as a cache, would keep it from being finalized


def _is_finished(thing: object) -> bool:
    if frame := FRAMES.get(type(thing)):
        return getattr(thing, frame) is None
    try:
        return getattr(thing, "closed", None) is True
    except Exception:  # a plugin's own property, or a detached stream's
        return False
