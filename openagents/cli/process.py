"""What a command changes in a process of its own. The library leaves its host's process as it finds it."""

import asyncio
import atexit
import gc
import io
import socket
import sys
from importlib.machinery import BuiltinImporter, ExtensionFileLoader
from itertools import compress
from types import AsyncGeneratorType, CoroutineType, GeneratorType, ModuleType

from openagents.cli.postponing import import_libraries

# By Python's own thresholds, what the runs in flight hold is searched for garbage again and again. But a run that
# failed or had a sub-agent keeps its files in memory until the next search, so only about forty may end between two.
THRESHOLDS = (6_000, 5, 3)
ONE_TURN_THRESHOLD = 100_000  # a start makes fewer objects than this
FRAMES = {GeneratorType: "gi_frame", CoroutineType: "cr_frame", AsyncGeneratorType: "ag_frame"}
ONLY_WARN = (asyncio.Future, asyncio.AbstractEventLoop, asyncio.Transport, socket.socket)  # as they are finalized
# A compiled module's objects may write as they are freed, and nothing shows it. Those of these modules do not.
HOLD_NOTHING = (sys.stdlib_module_names - {"_dbm", "_gdbm"}) | {"__main__", "pydantic_core", "_brotli", "zstandard"}


def tune_collector() -> None:
    """Call it before any plugin is imported: what exists by now is not searched for garbage again."""
    gc.freeze()
    gc.set_threshold(*THRESHOLDS)
    atexit.register(_spare_the_last_collections)


def tune_for_one_turn() -> None:
    """For a process whose start may be most of its work. Call it after `tune_collector`, and before any plugin."""
    gc.set_threshold(ONE_TURN_THRESHOLD)
    gc.callbacks.append(_end_the_start)
    import_libraries()

    from openagents.builtins.providers.routes import start_quickly

    start_quickly()
    gc.freeze()


def _end_the_start(*_: object) -> None:
    """A turn that gets as far as a collection is a long one. A threshold that a plugin has set stays."""
    if gc.get_threshold()[0] == ONE_TURN_THRESHOLD:
        gc.set_threshold(*THRESHOLDS)


def _spare_the_last_collections() -> None:
    """They take a tenth of a second, and matter only to something like a file that a plugin has left open."""
    if _has_other_compiled_modules() or _has_objects_to_finalize():
        gc.unfreeze()  # or what is frozen, such as a cache, would keep them from being finalized
    else:
        gc.freeze()


def _has_other_compiled_modules() -> bool:
    others = [module for name, module in [*sys.modules.items()] if name.partition(".")[0] not in HOLD_NOTHING]
    loaders = [vars(module).get("__loader__") for module in others if type(module) is ModuleType]  # not a lazy one
    return any(loader is BuiltinImporter or isinstance(loader, ExtensionFileLoader) for loader in loaders)


def _has_objects_to_finalize() -> bool:
    objects = gc.get_objects()
    kinds = [*map(type, objects)]
    finalized = {kind for kind in {*kinds} if hasattr(kind, "__del__") and not issubclass(kind, ONLY_WARN)}
    return not all(map(_is_finished, compress(objects, map(finalized.__contains__, kinds))))


def _is_finished(thing: object) -> bool:
    if frame := FRAMES.get(type(thing)):
        return getattr(thing, frame) is None
    try:
        return isinstance(thing, io.IOBase) and thing.closed
    except Exception:  # a plugin's own property, or a detached stream's
        return False
