"""LangChain's tools, which are known by their shape, so that LangChain is never imported."""

import asyncio
from typing import Any

import anyio

from openagents import Host, adapter


@adapter(name="langchain")
def make_tool(target: Any) -> type | None:
    """Take a LangChain tool, sync or async, wherever a tool may be given."""
    if not (hasattr(type(target), "tool_call_schema") and hasattr(target, "ainvoke")):
        return None

    class LangChainTool:
        name = target.name
        description = target.description
        parameters = _parameters(target)

        def __init__(self, host: Host) -> None:
            self.host = host

        async def invoke(self, params: dict[str, Any]) -> Any:
            if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
                return await target.ainvoke(params)
            return await self.host.in_background(target.ainvoke, params)  # LangChain needs asyncio

    return LangChainTool


def _parameters(target: Any) -> dict[str, Any]:
    schema = target.tool_call_schema
    if not isinstance(schema, dict):
        schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema.schema()
    schema = {key: part for key, part in schema.items() if key not in ("title", "description")}
    return schema | {"properties": target.args}  # a tool of one string says so only in `args`
