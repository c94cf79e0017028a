"""What the first release left unfinished goes on today."""

import shutil
from pathlib import Path

import pytest

from tests.promises.left_open import CASES, build

FIXTURE = Path(__file__).parents[1] / "fixtures" / "left-open-v1.db"
ASKS_LEFT = {"react": 1, "plan_execute": 2, "reflexion": 2}
ASKS_IN_ALL = {"react": 3, "plan_execute": 5, "reflexion": 4}


@pytest.mark.anyio
@pytest.mark.parametrize(("pattern", "place", "ending"), CASES)
async def test_a_run_of_the_first_release_resumes_and_repeats_nothing(tmp_path, pattern, place, ending):
    done, session_id, is_inside = [], f"{pattern}-{place}-{ending}", place == "inside"
    async with build(shutil.copy(FIXTURE, tmp_path), pattern, place, ending, done) as agent:
        info = await agent.runtime.session(session_id)
        assert info.status == ("paused" if ending == "paused" else "unfinished")
        result = await agent.run_detailed(session_id=session_id, decisions={call.id: True for call in info.calls})
    assert result.output == "Done."
    # A step whose call has an unknown outcome has failed, so its plan is made again, with one more step.
    replanning = 2 if (pattern, ending) == ("plan_execute", "cut") else 0
    assert done == ["pay"] * (ending == "paused") + ["ask"] * (ASKS_LEFT[pattern] + replanning + is_inside)
    assert result.usage.model_calls == ASKS_IN_ALL[pattern] + replanning + 2 * is_inside
