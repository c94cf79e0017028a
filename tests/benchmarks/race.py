"""Who runs which workload, and the rounds in which they take turns."""

import compileall
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
QUIET = {"AGNO_TELEMETRY": "false", "OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
WORKLOADS = ("rush", "short", "long", "stream", "crowd")
RUSH_AND_SHORT, BUT_RUSH = WORKLOADS[:2], WORKLOADS[1:]


class Contestant(NamedTuple):
    client: str
    workloads: tuple[str, ...] = WORKLOADS
    on_sqlite: bool = False
    over_tls: bool = False
    speedups: bool = True
    other_checkout: bool = False
    every: int = 1  # it runs in one round of this many


PEERS_ON_SQLITE = {
    "agno on SQLite": Contestant("with_agno", RUSH_AND_SHORT, on_sqlite=True),
    "LangGraph on SQLite": Contestant("with_langgraph", RUSH_AND_SHORT, on_sqlite=True, every=3),
    "pydantic-ai with DBOS on SQLite": Contestant("with_dbos", RUSH_AND_SHORT, on_sqlite=True, every=3),
}
# Those that cost far more than the best decide no ratio, and would take most of the time.
PEERS = {
    "agno": Contestant("with_agno", BUT_RUSH),
    "openai-agents": Contestant("with_openai_agents", BUT_RUSH, every=3),
    "LangGraph": Contestant("with_langgraph", BUT_RUSH, every=3),
    "pydantic-ai": Contestant("with_pydantic_ai", BUT_RUSH, every=3),
}
CONTESTANTS = {
    "OpenAgents on SQLite": Contestant("ours", on_sqlite=True),
    "on SQLite, with the commands' collector": Contestant("ours:command", (*RUSH_AND_SHORT, "crowd"), on_sqlite=True),
    "on SQLite, without speedups": Contestant("ours", RUSH_AND_SHORT, on_sqlite=True, speedups=False),
    "other checkout on SQLite": Contestant("ours", RUSH_AND_SHORT, on_sqlite=True, other_checkout=True),
    **PEERS_ON_SQLITE,
    "OpenAgents": Contestant("ours"),
    "without speedups": Contestant("ours", speedups=False),
    "other checkout": Contestant("ours", other_checkout=True),
    "with a subscriber": Contestant("ours:observed", ("short", "stream")),
    "on trio": Contestant("ours:trio", ("short", "stream", "crowd")),
    "over TLS": Contestant("ours", ("rush", "short", "stream"), over_tls=True),
    "bare httpx over TLS": Contestant("bare", ("short", "stream"), over_tls=True),
    "bare httpx": Contestant("bare", ("short", "long", "stream")),
    "bare httpx, small pools": Contestant("bare:pools", ("rush", "crowd")),
    "raw socket": Contestant("raw_socket", ("rush", "short", "long", "crowd")),
    **PEERS,
}


def python(*arguments, cwd=ROOT, **environment):
    command, environment = [sys.executable, "-m", *arguments], os.environ | QUIET | environment
    return subprocess.run(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


@contextmanager
def model_server(*certificate_and_key):
    """Yields its URL."""
    command = [sys.executable, "-m", "tests.benchmarks.server", *certificate_and_key]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as server:
        try:
            yield f"{'https' if certificate_and_key else 'http'}://127.0.0.1:{int(server.stdout.readline())}/v1"
        finally:
            server.terminate()


def make_certificate(folder):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=benchmark"
    command += " -addext subjectAltName=IP:127.0.0.1 -out certificate.pem -keyout key.pem"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "certificate.pem", folder / "key.pem"


def with_our_tests(checkout, folder):
    """A folder in which `python -m` finds another checkout's package beside this one's benchmarks."""
    shutil.copytree(checkout / "openagents", folder / "openagents")
    (folder / "tests").symlink_to(ROOT / "tests")
    compileall.compile_dir(folder / "openagents", quiet=2)
    return folder


def race(names, workloads, rounds, other_checkout=None):
    """Yields a round's number, a name and its figures. Contestants take turns, so that they share any noise."""
    for folder in (ROOT / "openagents", ROOT / "tests/benchmarks", sysconfig.get_path("purelib")):
        compileall.compile_dir(folder, quiet=2)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        other = other_checkout and with_our_tests(other_checkout, scratch / "other")
        plain_url = stack.enter_context(model_server())
        if any(CONTESTANTS[name].over_tls for name in names):
            certificate, key = make_certificate(scratch)
            tls_url = stack.enter_context(model_server(certificate, key))

        def measure(contestant, workload):
            environment = {} if contestant.speedups else {"OPENAGENTS_NO_SPEEDUPS": "1"}
            environment |= {"SSL_CERT_FILE": str(certificate)} if contestant.over_tls else {}
            with tempfile.TemporaryDirectory() as folder:
                arguments = [contestant.client, workload, tls_url if contestant.over_tls else plain_url]
                arguments += [f"{folder}/sessions.db"] if contestant.on_sqlite else []
                cwd = other if contestant.other_checkout else ROOT
                printed = python("tests.benchmarks.client", *arguments, cwd=cwd, **environment)
            return json.loads(printed.splitlines()[-1])

        for number in range(rounds):
            for workload in workloads:
                for name in names:
                    if workload in CONTESTANTS[name].workloads and number % CONTESTANTS[name].every == 0:
                        yield number + 1, name, measure(CONTESTANTS[name], workload)
