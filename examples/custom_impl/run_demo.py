"""An agent whose memory, pattern and tool all come from plugins.py. It needs no API key."""

import asyncio
from pathlib import Path

from openagents import Runtime


async def main() -> None:
    async with Runtime.from_config(Path(__file__).with_name("agent.json")) as runtime:
        for text in ("hello", "/weather Shanghai", "/weather", "/weather Atlantis", "/tool weather Paris"):
            print(f"> {text}")
            print(await runtime.run(agent_id="assistant", session_id="demo", input_text=text))


if __name__ == "__main__":
    asyncio.run(main())
