"""The job that every contestant is given: five typed async tools, and what each workload must yield."""

from typing import Literal, NamedTuple

INSTRUCTIONS = "You are a careful assistant. Use the tools."
DELTAS = 1000
calls = []


class Workload(NamedTuple):
    tool_calls: int
    runs: int
    together: int = 1
    reply_s: float = 0


WORKLOADS = {
    "short": Workload(tool_calls=4, runs=60),
    "long": Workload(tool_calls=100, runs=3),
    "stream": Workload(tool_calls=0, runs=8),
    "crowd": Workload(tool_calls=4, runs=256, together=256, reply_s=0.2),
    "rush": Workload(tool_calls=4, runs=256, together=64),
    "start": Workload(tool_calls=0, runs=1),
}


async def add(a: int, b: int) -> int:
    """Add two integers."""
    calls.append("add")
    return a + b


async def weather(city: str, unit: Literal["c", "f"] = "c") -> str:
    """Tell the weather in a city."""
    calls.append("weather")
    return f"21{unit} in {city}"


async def order_status(order_id: int) -> str:
    """Look up an order."""
    calls.append("order_status")
    return f"order {order_id} has shipped"


async def convert(amount: float, currency: str) -> str:
    """Convert euros to a currency."""
    calls.append("convert")
    return f"{amount * 2} {currency}"


async def tag(labels: list[str]) -> str:
    """Tag the conversation."""
    calls.append("tag")
    return "+".join(labels)


TOOLS = [add, weather, order_status, convert, tag]
# The model's calls, in rotation, and the results that the server insists on.
SCRIPT = [
    ("add", {"a": 2, "b": 3}, "5"),
    ("weather", {"city": "Paris", "unit": "c"}, "21c in Paris"),
    ("order_status", {"order_id": 7}, "order 7 has shipped"),
    ("convert", {"amount": 1.5, "currency": "CHF"}, "3.0 CHF"),
    ("tag", {"labels": ["a", "b"]}, "a+b"),
]


def answer(workload):
    if workload == "stream":
        return "".join(f"w{n} " for n in range(DELTAS)) + "end"
    return f"done after {WORKLOADS[workload].tool_calls} calls"
