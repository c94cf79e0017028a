from importlib.util import find_spec

import pytest

from openagents import tool
from tests.batteries.helpers import KEY, ModelServer


@pytest.fixture
def server():
    with ModelServer() as running:
        yield running
        running.shutdown()


@pytest.fixture
def mem0_on_loopback(server, tmp_path, monkeypatch):
    if find_spec("mem0") is None:
        pytest.skip("needs the mem0 extra")
    monkeypatch.chdir(tmp_path)
    settings = {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": server.url, "MEM0_DIR": tmp_path, "MEM0_TELEMETRY": False}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("OPENROUTER_API_KEY", raising=False)


@pytest.fixture
def charges():
    """The amounts that the tool `charge` has taken. The tool `broken` always fails."""
    taken = []

    @tool
    async def charge(amount: int) -> str:
        """Charge the card."""
        taken.append(amount)
        return f"receipt {len(taken)}"

    @tool
    async def broken() -> str:
        raise OSError("the printer is on fire")

    return taken
