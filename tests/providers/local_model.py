"""A real llama.cpp server with a small model, for tests anywhere in the suite."""

import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest


@contextmanager
def llama_server(shared, size="135M", *options):
    """Yields its `api_base`. Only "1.7B" calls tools unforced. `options` are llama-server's, such as "-c", "2048"."""
    if not (shutil.which("micromamba") and shutil.which("uv")):
        pytest.skip("the local model is installed with micromamba and uv")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.NamedTemporaryFile() as log:
        command = [shared / "local-model" / "serve", str(port), size, *options]
        process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 600
            while not is_healthy(port):
                assert process.poll() is None and time.monotonic() < deadline, Path(log.name).read_text()
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()
            process.wait()


def is_healthy(port):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    return False
