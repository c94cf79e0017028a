import csv
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/evals"


class RightWithTools(BaseHTTPRequestHandler):
    """A Chat Completions server whose model knows the answers only when it is offered a tool."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with open(EXAMPLE / "cases.csv", newline="") as file:
            answers = {row["input"]: int(row["expected"]) for row in csv.DictReader(file)}
        answer = answers[request["messages"][-1]["content"]] + (0 if request.get("tools") else 1)
        choice = {"message": {"content": f"There are {answer:,} in 2 crates."}, "finish_reason": "stop"}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice]}).encode())


@pytest.mark.real
def test_the_example_compares_two_agents(tmp_path):
    with HTTPServer(("127.0.0.1", 0), RightWithTools) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        command = [sys.executable, EXAMPLE / "compare.py", f"http://127.0.0.1:{server.server_port}/v1"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        server.shutdown()
    assert "calc against alone: +100.0 points" in done.stdout, done.stderr
    assert (tmp_path / "report.html").exists()
