"""`openagents serve` and `openagents mcp`."""

import socket
import sys
from argparse import Namespace
from contextlib import redirect_stdout

import anyio

from openagents import ConfigError, Host, Runtime
from openagents.config import RuntimeConfig
from openagents.server import running
from openagents.server.access import Access, configured_key
from openagents.server.arguments import LOOPBACK
from openagents.server.callers import Callers
from openagents.server.reloading import UntilReplaced
from openagents.toolkit import require_extra


def serve(config: RuntimeConfig, args: Namespace) -> None:
    with listen(config, args) as listener:
        serve_on(listener, config, args)


def listen(config: RuntimeConfig, args: Namespace) -> socket.socket:
    require_extra("hypercorn", "serve")
    require_extra("starlette", "serve")
    return running.listen(args.host, args.port, _access(config, args))


def serve_on(
    listener: socket.socket,
    config: RuntimeConfig,
    args: Namespace,
    until_replaced: UntilReplaced | None = None,
) -> None:
    from openagents.server.app import http_app

    access = _access(config, args)
    running.check_exposure(args.host, access)  # a reload may have lost the key
    runtime = Runtime.from_config(config)
    anyio.run(running.serve_http, http_app(runtime, access), runtime, listener, "", args.grace_s, until_replaced)


def mcp(config: RuntimeConfig, args: Namespace) -> None:
    require_extra("mcp", "mcp")
    from openagents.server.mcp import Offer

    if args.port is not None:
        require_extra("hypercorn", "serve")
        access = _access(config, args)
        with running.listen(args.host, args.port, access) as listener:
            anyio.run(running.serve_mcp_http, Offer(config, args.tool), access, listener, args.grace_s)
    elif args.host != LOOPBACK:
        raise ConfigError("--host is for HTTP. Give --port too, or leave both out for stdio.")
    elif args.agents:
        raise ConfigError("--agent is for users, and stdio has none. Give --port and --authenticate, or leave it out.")
    else:
        with redirect_stdout(sys.stderr):
            offer = Offer(config, args.tool)
        anyio.run(running.serve_mcp_stdio, offer, args.grace_s)


def _access(config: RuntimeConfig, args: Namespace) -> Access:
    path = args.authenticate
    try:
        authenticate = None if path is None else Host(config).import_object(path)
    except ConfigError as error:
        raise ConfigError(f"--authenticate: {error}") from error
    if path is not None and not callable(authenticate):
        raise ConfigError(f'--authenticate: "{path}" is no function. Give module:function.')
    callers = Callers([agent.id for agent in config.agents], authenticate, args.agents)
    origins = getattr(args, "cors_origins", ())  # only `serve` has them
    return Access(configured_key(config), args.allow_host, args.max_body_bytes, args.max_runs, callers, origins)
