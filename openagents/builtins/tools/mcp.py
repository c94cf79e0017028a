"""The tools of an MCP server. The SDK is slow to import, so what needs it is in the modules beside this one."""

import json
import logging
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial
from importlib import import_module
from io import StringIO
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import anyio
import httpx
from pydantic import BeforeValidator, PositiveInt

from openagents import ConfigError, Context, Host, PluginError, Tool, ToolError, tool
from openagents.builtins.tools.redaction import ConfiguredSecrets
from openagents.toolkit import require_extra

if TYPE_CHECKING:
    from openagents.builtins.tools.mcp_link import MCPLink

# Pasted blocks often hold a bare port or flag where a process takes text.
Text = Annotated[str, BeforeValidator(lambda value: json.dumps(value) if isinstance(value, int | float) else value)]
Transport = Literal["stdio", "http", "streamable-http", "streamable_http", "streamableHttp", "sse"]
SLOW_FAILURE_S = 5
"""Seconds after which the failure of an `optional` MCP server counts as slow."""
REST_S = 60
"""Seconds for which such a server is then not tried again."""

log = logging.getLogger("openagents")


@tool(name="mcp")
class MCPTools:
    """Offer each tool of an MCP server, started by `command` or reached at `url`.

    Args:
        command: The program to start. A virtual environment's own programs are found before those on PATH.
        args: Its arguments.
        env: Its variables. Of this process's, it inherits only the likes of PATH and HOME.
        envFile: A file of more variables, which `env` outranks. The builtin tools keep it from the model.
        cwd: Its working folder; by default the config's.
        url: The address of a running server.
        headers: Sent with each request to `url`.
        include: Names or globs of the tools to offer; by default all.
        exclude: Names or globs of tools to leave out.
        approval: Names or globs of the tools that need approval, or true for all.
        prefix: Put before each tool's name, to tell two servers' tools apart.
        connect_timeout_ms: The time that the server has to start, and to list its tools.
        type: "sse" for the older HTTP transport, which is assumed if `url` ends in /sse.
        transport: The same as `type`.
        disabled: Offer nothing and start nothing.
        description: Accepted in a pasted block, and ignored.
        timeout: Ignored likewise, since its unit varies. Set `timeout_ms` on the tool entry.
        autoApprove: Names or globs of the tools that need no approval. Every other tool then needs it.
        alwaysAllow: The same as `autoApprove`.
        optional: If the server cannot be reached, log a warning and run without its tools.
    """

    def __init__(
        self,
        host: Host,
        command: str | None = None,
        args: Sequence[Text] = (),
        env: dict[str, Text] | None = None,
        cwd: Path | None = None,
        url: str | None = None,
        headers: dict[str, Text] | None = None,
        include: list[str] | None = None,
        exclude: list[str] | None = None,
        approval: list[str] | bool = False,
        prefix: str = "",
        connect_timeout_ms: PositiveInt = 60_000,
        type: Transport | None = None,
        transport: Transport | None = None,
        disabled: bool = False,
        description: str | None = None,
        timeout: float | None = None,
        autoApprove: list[str] | None = None,
        alwaysAllow: list[str] | None = None,
        optional: bool = False,
        envFile: Path | None = None,
    ) -> None:
        """A plain name in `include`, `exclude` or `approval` that the server lacks fails the run, since a misspelling
        would leave the real tool unguarded.

        A result is the server's text, its structured content, or both as a list. Images and binary resources are
        attachments, and progress becomes `tool.progress`. Values of `env` and `headers` are redacted in errors. A call
        is in doubt if it times out, or if the server dies or has an internal error.

        One connection serves all the agent's runs, and a changed list of tools applies from the next run. A `command`
        inherits `HOME`, `LOGNAME`, `PATH`, `SHELL`, `TERM` and `USER`, and is terminated 2 seconds after its stdin
        closes. A `url` obeys the variables for proxies and certificates.

        A pasted block may have its servers under `mcpServers`, `servers` or `"mcp": {"servers": ...}`. A server may
        also use `${env:NAME}`, `${workspaceFolder}`, `${workspaceFolderBasename}`, `${userHome}`,
        `${pathSeparator}` and `${/}`. `${input:ID}` is the `default` of that entry of `inputs`.
        """
        self._host, self._prefix, self._disabled = host, prefix, disabled
        self._patterns = {
            "include": ["*"] if include is None else include,
            "exclude": exclude or [],
            "approval": approval if isinstance(approval, list) else ["*"] * approval,
        }
        self._unattended: list[str] | None = None
        if autoApprove is not None or alwaysAllow is not None:
            self._unattended = [*(autoApprove or ()), *(alwaysAllow or ())]
        self._secrets = ConfiguredSecrets()
        self._timeout_s = connect_timeout_ms / 1000
        self._is_optional, self._rests_until = optional, 0.0
        # By process id. A forked child must neither use its parent's connection nor let it be collected and closed.
        self._links: dict[int, MCPLink] = {}
        if disabled:
            return
        require_extra("mcp", "mcp")
        if envFile:
            env = _variables_in(envFile) | (env or {})
            host.private_paths.add(envFile)
        kind = type or transport
        if command and not (url or headers) and kind in (None, "stdio"):
            self._label = Path(command).name
            self._address: dict[str, Any] = {"command": _program(command), "args": [*args], "env": env}
            self._address["cwd"] = cwd or host.folder
            self._secrets.add((env or {}).values())
            host.protected_paths |= _program_files(self._address["cwd"], command, args)
        elif url and not (command or args or env or cwd) and kind != "stdio":
            address = _checked_url(url)
            self._label = address.netloc.decode()  # the rest of a URL may hold a key
            is_sse = kind == "sse" if kind else address.path.rstrip("/").endswith("/sse")
            self._address = {"url": url, "headers": _checked_headers(headers or {}), "is_sse": is_sse}
            self._secrets.add_headers(self._address["headers"])
            self._secrets.add([address.password, *(value for _, value in address.params.multi_items())])
        else:
            raise ConfigError(
                'give either "command" (with "args", "env", "cwd") for a stdio server, '
                'or "url" (with "headers") for an HTTP one.'
            )

    async def tools(self) -> list[Tool]:
        if self._disabled or time.monotonic() < self._rests_until:
            return []
        link, started = await self._link(), time.monotonic()
        try:
            listed = await self._ask(link, link.tools)
        except PluginError as error:
            if not self._is_optional:
                raise
            log.warning("%s It is optional, so this run goes on without its tools.", error)
            if time.monotonic() - started > SLOW_FAILURE_S:  # or every run would wait as long
                self._rests_until = time.monotonic() + REST_S
            return []
        self._check_names([each.name for each in listed])
        return [
            Tool(
                self._prefix + each.name,
                each.description or each.title or "",
                {"properties": {}, **each.input_schema},  # some providers refuse an object without them
                partial(self._invoke, each.name),
                approval=self._needs_approval(each.name),
            )
            for each in listed
            if self._matches("include", each.name) and not self._matches("exclude", each.name)
        ]

    async def aclose(self) -> None:
        if link := self._links.get(os.getpid()):
            await self._host.in_background(link.aclose)

    async def _link(self) -> "MCPLink":
        if (pid := os.getpid()) not in self._links:
            module = await anyio.to_thread.run_sync(import_module, "openagents.builtins.tools.mcp_link")
            self._links.setdefault(pid, module.MCPLink(self._host, self._label, self._address, self._timeout_s))
        return self._links[pid]

    async def _invoke(self, name: str, params: dict[str, Any], context: Context) -> Any:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            context.progress({"progress": progress, "total": total, "message": message})

        link = await self._link()
        return await self._ask(link, link.call, name, params, report)

    async def _ask(self, link: "MCPLink", method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return await self._host.in_background(method, *arguments)
        except anyio.get_cancelled_exc_class():
            link.doubt()  # here, since the next call may reach the background loop before this cancellation does
            raise
        except ToolError as error:
            raise ToolError(self._secrets.redact(str(error)), outcome=error.outcome) from None
        except PluginError as error:
            raise PluginError(self._secrets.redact(str(error))) from None

    def _needs_approval(self, name: str) -> bool:
        if self._unattended is not None and not any(fnmatchcase(name, pattern) for pattern in self._unattended):
            return True
        return self._matches("approval", name)

    def _matches(self, option: str, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self._patterns[option])

    def _check_names(self, names: list[str]) -> None:
        """A misspelt name under `approval` or `exclude` would leave the real tool unguarded."""
        for option, patterns in self._patterns.items():
            for name in patterns:
                if name not in names and not re.search(r"[*?\[]", name):
                    nearest = ", ".join(get_close_matches(name, names, cutoff=0)) or "none"
                    raise ConfigError(
                        f'"{option}" names the tool "{name}", which the MCP server {self._label} does not have. '
                        f"The nearest that it has: {nearest}."
                    )


def _variables_in(path: Path) -> dict[str, str]:
    from dotenv import dotenv_values

    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"envFile: {path}: {error.strerror}. Check the path, and that it is readable.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"envFile: {path} is not UTF-8 text. Save it as UTF-8.") from error
    return {name: value for name, value in dotenv_values(stream=StringIO(text)).items() if value is not None}


def _program(command: str) -> str:
    """Notebooks and services run in a virtual environment without having it on PATH."""
    if sys.prefix != sys.base_prefix and Path(command).name == command:
        return shutil.which(command, path=Path(sys.executable).parent) or command
    return command


def _program_files(cwd: Path, command: str, args: Sequence[str]) -> set[Path]:
    """The files that a command line names. One of them is the server's code."""
    names = [command, *args]
    for flag, module in pairwise(args):
        if flag == "-m":
            stem = module.replace(".", "/")
            names += [f"{stem}.py", f"{stem}/__init__.py", f"{stem}/__main__.py"]
    return {cwd / name for name in names if os.path.isfile(cwd / name)}


def _checked_url(url: str) -> httpx.URL:
    try:
        if (address := httpx.URL(url)).scheme in ("http", "https") and address.host:
            return address
    except httpx.InvalidURL:
        pass
    raise ConfigError('"url" must be an http or https address, such as "http://127.0.0.1:8000/mcp".')


def _checked_headers(headers: dict[str, str]) -> dict[str, str]:
    """The HTTP client's own complaint would quote the value."""
    headers = {name: value.strip() for name, value in headers.items()}
    for name, value in headers.items():
        if not ((name + value).isascii() and (name + value).isprintable()):
            raise ConfigError(f"the header {name!r} must be one line of ASCII. Check the variable that fills it.")
    return headers
