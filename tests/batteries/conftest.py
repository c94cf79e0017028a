import pytest

from openagents import tool
from tests.batteries.helpers import ModelServer


@pytest.fixture
def server():
    with ModelServer() as running:
        yield running
        running.shutdown()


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
