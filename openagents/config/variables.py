"""Fills in `${VAR}`, and the placeholders of the server blocks that people paste from their editors."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from openagents.config.source import MAX_DEPTH
from openagents.errors import ConfigError
from openagents.signatures import Location

PLACEHOLDER = re.compile(r"\$(\$?)\{([^{}]*)\}")
VARIABLE = re.compile(r"([A-Za-z_]\w*)(?::-(.*))?", re.DOTALL)
NAMESPACED = re.compile(r"\w+[:.][A-Za-z_]")  # as in ${input:token}, which no shell script would mean
# Below these keys a placeholder would be sent as a key or a command. Elsewhere it may be part of a prompt.
SETTINGS = {"mcpServers", "servers", "headers", "api_key", "api_base"}


class Expanded(str):
    """Text that came from a variable, and so may stand for a number."""


def expand(raw: dict[str, Any], env: Mapping[str, str], folder: Path, report: Callable[[Location, str], None]) -> Any:
    """Fill in `${VAR}` and `${VAR:-default}`. `$${` is a literal `${`."""
    workspace = folder.parent if folder.name in (".vscode", ".cursor") else folder
    known = {"workspaceFolder": str(workspace), "workspaceFolderBasename": workspace.name, "pathSeparator": os.sep}
    known |= {"userHome": os.path.expanduser("~"), **env}
    editors = {"/": os.sep, **_input_defaults(raw)}

    def fill(at: Location, is_setting: bool, match: re.Match[str]) -> str:
        escaped, inside = match.groups()
        variable = VARIABLE.fullmatch(inside.removeprefix("env:") if is_setting else inside)
        if not (variable or is_setting):
            return match[0]
        if escaped:
            return match[0][1:]
        if variable:
            name, default = variable.groups()
            if default is not None or name in known:
                return known.get(name) or default or ""
            report(at, f"the variable {name} is not set. Set it, add it to .env, or write ${{{name}:-default}}.")
        elif inside in editors:
            return editors[inside]
        elif "args" not in at or NAMESPACED.match(inside):
            report(at, f"{match[0]} cannot be filled in here. Write ${{NAME}}, and set NAME or add it to .env.")
        return match[0]

    def walk(value: Any, at: Location, is_setting: bool) -> Any:
        if len(at) > MAX_DEPTH:
            raise ConfigError(f"A config may nest {MAX_DEPTH} levels at most.")
        if isinstance(value, dict):
            is_used, is_setting = value.get("disabled") is not True, is_setting or value.get("type") == "mcp"
            return {
                key: walk(item, (*at, key), is_used and (is_setting or key in SETTINGS) and key != "description")
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [walk(item, (*at, index), is_setting) for index, item in enumerate(value)]
        if isinstance(value, str) and "${" in value:
            return Expanded(PLACEHOLDER.sub(partial(fill, at, is_setting), value))
        return value

    return walk(raw, (), False)


def _input_defaults(raw: dict[str, Any]) -> dict[str, str]:
    """VS Code asks its user for each of `inputs`. With nobody to ask, only a default can fill one."""
    block = raw["mcp"] if isinstance(raw.get("mcp"), dict) else raw
    inputs = block["inputs"] if isinstance(block.get("inputs"), list) else []
    return {f"input:{x.get('id')}": str(x["default"]) for x in inputs if isinstance(x, dict) and "default" in x}
