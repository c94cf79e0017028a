"""A fake bank, and a fake airline that also sells rooms. All that they do goes in one ledger.

Neither removes duplicates: a charge that is sent twice is taken twice, whatever its key.
"""

import json
import os
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

LEDGER = Path(os.environ.get("TRAVEL_DATA", Path(__file__).with_name(".openagents")), "ledger.txt")
PORT = int(os.environ.get("TRAVEL_PORT", 8642))
DELAY_S = float(os.environ.get("TRAVEL_DELAY_S", 0.5))  # between acting and answering: time for you to kill the agent


class Service:
    def __init__(self, name: str) -> None:
        self.name = name
        self.count = 0
        self.receipts: dict[str, str] = {}
        self.closed_keys: set[str] = set()

    def look_up(self, key: str) -> tuple[int, str]:
        if key in self.receipts:
            return 200, self.receipts[key]
        # The request may still be on its way. Refusing it from now on keeps this answer true.
        self.closed_keys.add(key)
        return 404, "That request never arrived."

    def act(self, action: str, key: str, what: str) -> tuple[int, str]:
        if key in self.closed_keys:
            return 410, "That request came too late."
        if (action, what) == ("hotel", "Venice"):
            return 422, "Venice is sold out."
        self.count += 1
        self.receipts[key] = receipt = f"{self.name}-{self.count}"
        with LEDGER.open("a") as ledger:
            print(f"{receipt}: {action} {what}", file=ledger)
        return 200, receipt


SERVICES = {name: Service(name) for name in ("bank", "airline")}
one_at_a_time = threading.Lock()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        _, name, action = self.path.split("/")
        order = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with one_at_a_time:
            if action == "look_up":
                status, text = SERVICES[name].look_up(order["key"])
            else:
                status, text = SERVICES[name].act(action, order["key"], order["what"])
        time.sleep(DELAY_S)
        self.send_response_only(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def handle(self) -> None:
        with suppress(ConnectionError):  # the agent was killed
            super().handle()


if __name__ == "__main__":
    LEDGER.parent.mkdir(parents=True, exist_ok=True)
    LEDGER.write_text("")
    with ThreadingHTTPServer(("127.0.0.1", PORT), Handler) as server:
        print(f"Listening on port {server.server_port}", flush=True)
        server.serve_forever()
