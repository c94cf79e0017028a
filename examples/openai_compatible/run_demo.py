"""Ask any Chat Completions server one question. Copy .env.example to .env first."""

import sys
from pathlib import Path

import anyio

from openagents import OpenAgentsError, Runtime


async def main(question: str) -> None:
    async with Runtime.from_config(Path(__file__).with_name("agent.json")) as runtime:
        print(await runtime.run(agent_id="assistant", session_id="demo", input_text=question))


if __name__ == "__main__":
    try:
        anyio.run(main, " ".join(sys.argv[1:]) or "What is the capital of France?")
    except OpenAgentsError as error:
        sys.exit(f"{type(error).__name__}: {error}")
