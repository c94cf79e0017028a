"""A stored run with a handoff, an edit, an answer and a caller's tool still opens and resumes."""

import shutil
from pathlib import Path

import pytest

from tests.tenants.stored import build


@pytest.mark.anyio
async def test_format_2(tmp_path):
    path = shutil.copy(Path(__file__).parents[1] / "fixtures" / "handed-off-v2.db", tmp_path)
    async with build(path, "Done.", "Again.") as agent:
        info = await agent.runtime.session("s")
        [pending] = info.calls
        assert (info.agent_id, info.metadata, pending.external) == ("billing", {"tenant": "acme"}, True)
        done = await agent.run_detailed(session_id="s", decisions={pending.id: {"result": "Oslo"}})
        edited, *given = [message.text for message in done.messages if message.role == "tool"][1:]
        assert '{"cents": 5}' in edited and edited.endswith("refunded 5") and given == ["太贵", "Oslo"]
        assert (await agent.run_detailed("more", session_id="s")).agent_id == "billing"
