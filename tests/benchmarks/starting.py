"""What one answer costs a new process: from `openagents run`, and from `Agent(...)` in a script.

python -m tests.benchmarks.starting [--against PATH]

Run it with every extra installed. Each process has compiled bytecode, a commented config with two tools, and a loopback
Chat Completions server that answers at once as a model on the price list. Its answer is checked, and so is its cost
where it prints one. The figures cover the whole process, up to its exit. `--against PATH` takes turns with another
checkout of the project.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from statistics import median

from tests.benchmarks.race import ROOT
from tests.benchmarks.report import print_table
from tests.benchmarks.server import ENVELOPE, USAGE, chunk

ANSWER = "Hello there."
MODEL = "gpt-4o"
COST = (USAGE["prompt_tokens"] * 2.5 + USAGE["completion_tokens"] * 10) / 1e6
CONFIG = """{
  // As `openagents init` writes them, configs have comments.
  "llm": {"provider": "openai_compatible", "model": "%s", "api_base": "%s"},
  "instructions": "You are a careful assistant. Use the tools.",
  "tools": ["calc", "current_time"],
}"""
SCRIPT = """
from openagents import Agent

def add(a: int, b: int) -> int:
    "Add two integers."
    return a + b

agent = Agent(llm={"provider": "openai_compatible", "model": "%s", "api_base": "%s"}, tools=[add])
print(agent.run_sync("Hello"))
"""
RUN = ("-m", "openagents", "run", "agent.json", "Hello")
CASES = {
    "`openagents run`": RUN,
    "with `--session`": (*RUN, "--session", "{number}"),
    "with `--json`": (*RUN, "--json"),
    "A script": ("script.py",),
}


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        message = {"role": "assistant", "content": ANSWER}
        if request.get("stream"):
            kind = "text/event-stream"
            body = chunk(message, "stop", model=MODEL) + chunk(None, usage=USAGE, model=MODEL) + b"data: [DONE]\n\n"
        else:
            kind = "application/json"
            choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
            body = json.dumps(ENVELOPE | {"model": MODEL, "choices": choices, "usage": USAGE}).encode()
        self.send_response(200)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def model_server():
    """Yields its URL."""
    with HTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def write_project(folder, url):
    (folder / "agent.json").write_text(CONFIG % (MODEL, url))
    (folder / "script.py").write_text(SCRIPT % (MODEL, url))


def measure(folder, arguments):
    """Seconds of CPU, and by the clock."""

    def clocks():
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return used.ru_utime + used.ru_stime, time.perf_counter()

    environment = os.environ | {"PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": ""}
    before = clocks()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    after = clocks()
    assert done.returncode == 0 and ANSWER in done.stdout, done
    if "--json" in arguments:
        assert abs(json.loads(done.stdout)["usage"]["cost"] - COST) < 1e-12, done.stdout
    return [end - start for start, end in zip(before, after, strict=True)]


def race(checkouts, rounds):
    """The samples of each case, for each checkout. A first round compiles the bytecode, and is not counted."""
    samples = {case: [[] for _ in checkouts] for case in CASES}
    with tempfile.TemporaryDirectory() as scratch, model_server() as url:
        folders = [Path(scratch, str(number)) for number in range(len(checkouts))]
        for checkout, folder in zip(checkouts, folders, strict=True):
            shutil.copytree(checkout / "openagents", folder / "openagents")
            write_project(folder, url)
        for number in range(rounds + 1):
            for case, arguments in CASES.items():
                for folder, taken in zip(folders, samples[case], strict=True):
                    figures = measure(folder, [each.format(number=number) for each in arguments])
                    if number:
                        taken.append(figures)
    return samples


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--against", type=Path, metavar="PATH", help="race another checkout of the project too")
    options = parser.parse_args()
    rows = []
    for case, samples in race([ROOT, options.against] if options.against else [ROOT], options.rounds).items():
        ours, *others = ([median(column) for column in zip(*taken, strict=True)] for taken in samples)
        cells = [f"{seconds:.2f}" for seconds in ours]
        for other in others:
            cells += [f"{theirs:.2f} ({own / theirs - 1:+.0%})" for own, theirs in zip(ours, other, strict=True)]
        rows.append([case, *cells])
    print_table(["Medians", "CPU s", "Wall s", *(["Other, CPU s", "Other, wall s"] if options.against else [])], rows)
