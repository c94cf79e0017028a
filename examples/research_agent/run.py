"""Asks the lead agent one question, and shows each agent's tool calls as they start."""

import sys
from pathlib import Path

import anyio

from openagents import Runtime


async def main(question: str) -> None:
    async with Runtime.from_config(Path(__file__).with_name("agent.json")) as runtime:
        llm = runtime.config.agents[0].llm
        if llm and llm.provider == "mock":  # it makes only the calls that "/tool" spells out
            question = f"/tool research /tool search {question}"
        async with runtime.stream(question, agent_id="lead") as events:
            async for event in events:
                if event.name == "tool.started":
                    print(f"[{event.agent_id}] {event.data['tool']} {event.data['params']}")
                elif event.name == "model.delta":
                    print(event.data["text"], end="", flush=True)
        print()


if __name__ == "__main__":
    anyio.run(main, " ".join(sys.argv[1:]) or "What causes spring tides?")
