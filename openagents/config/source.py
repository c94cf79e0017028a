"""From a file to plain data: JSON5 and `.env`; and the modules beside the file."""

import json
import pkgutil
import re
import sys
import traceback
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from openagents.errors import ConfigError, describe

MAX_BYTES = 256 * 1024
"""Bytes of a config file."""
MAX_DEPTH = 32
"""Levels of nesting in a config file."""


def read_config(path: Path) -> Any:
    import json5

    try:
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(f"{path}: a config may be {MAX_BYTES // 1024} KB at most. Split it.")
        text = path.read_text(encoding="utf-8-sig")
        if not text.strip():
            raise ConfigError(f"{path}: the file is empty. The least config is {{}}.")
        # json5 leaves an escaped emoji as two surrogates, which the standard library joins.
        return json.loads(json.dumps(json5.loads(text, allow_duplicate_keys=False)))
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Check the path, or run `openagents init`.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError:
        raise ConfigError(f"{path}: a config may nest {MAX_DEPTH} levels at most.") from None
    except ValueError as error:
        fault = re.sub(r"(?s)^<string>:(\d+) (.*) at column (\d+)$", r"line \1, column \3: \2", str(error))
        raise ConfigError(f"{path}: {fault}. Correct the JSON.") from error


def read_env(path: Path) -> dict[str, str]:
    from dotenv import dotenv_values

    try:
        with path.open(encoding="utf-8-sig") as file:
            return {name: value for name, value in dotenv_values(stream=file).items() if value is not None}
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Check the path, and that it is readable.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: cannot be read as UTF-8 text. Save it as UTF-8.") from error


def import_path(path: str, folder: Path) -> Any:
    """Import `pkg.mod`, `pkg.mod.Name` or `pkg.mod:Name`, looking in `folder` first."""
    top = re.split("[.:]", path)[0]
    invalidate_caches()
    beside = PathFinder.find_spec(top, [str(folder)]) if top else None
    loaded = getattr(sys.modules.get(top), "__file__", None)
    if beside and beside.origin and top in sys.modules and Path(loaded or "").resolve() != Path(beside.origin):
        if top in sys.stdlib_module_names or top == "openagents" or "site-packages" in (loaded or ""):
            raise ConfigError(f"{beside.origin} has the name of a module that is in use. Rename it.")
        # Another config's folder had a module of this name.
        for name in [name for name in sys.modules if name.partition(".")[0] == top]:
            del sys.modules[name]
    sys.path.insert(0, str(folder))
    try:
        if "." in path and ":" not in path:
            # resolve_name would hide the module's own ImportError behind a missing attribute.
            module, _, name = path.rpartition(".")
            parent = import_module(module)
            is_module = hasattr(parent, "__path__") and not hasattr(parent, name)
            return import_module(path) if is_module else getattr(parent, name)
        return pkgutil.resolve_name(path)
    except ConfigError:
        raise
    except Exception as error:
        hint = f"Give a module's name, without .py. It is looked for in {folder}, then among the installed ones."
        for frame in traceback.extract_tb(error.__traceback__):
            if frame.name == "<module>":
                hint = f"See {frame.filename}, line {frame.lineno}."
        raise ConfigError(f'cannot import "{path}": {describe(error)}. {hint}') from error
    finally:
        sys.path.remove(str(folder))
        if beside and str(folder) not in sys.path:
            sys.path.append(str(folder))  # for what the module imports later
