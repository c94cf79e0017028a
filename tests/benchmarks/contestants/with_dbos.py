"""pydantic-ai made durable by DBOS: each run is a workflow, and each model call and tool call a step of it."""

import base64
import pickle

from dbos import DBOS
from pydantic_ai import Agent, UsageLimits
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.benchmarks.task import INSTRUCTIONS, TOOLS, WORKLOADS, answer


def as_stored(name):
    """A workload's answer, the form in which DBOS stores it, and the least number of steps that lead to it."""
    pickled = base64.b64encode(pickle.dumps(answer(name))).decode()
    return f"('{answer(name)}', '{pickled}', {2 * WORKLOADS[name].tool_calls + 1})"


STORED_ANSWERS = f"""
    WITH expected (answer, output, steps) AS (VALUES {as_stored("short")}, {as_stored("long")})
    SELECT count(*) FROM workflow_output AS run JOIN expected USING (output)
    WHERE answer = ? AND steps <= (SELECT count(*) FROM operation_outputs WHERE workflow_uuid = run.workflow_uuid)
"""


def build(url, option, database):
    # It has no admin server, and reaches Conductor only with a key.
    settings = {"system_database_url": f"sqlite:///{database}", "enable_otlp": False, "log_level": "WARNING"}
    DBOS(config={"name": "bench", **settings})
    model = OpenAIChatModel("bench", provider=OpenAIProvider(base_url=url, api_key="unused"))
    steps = [DBOS.step()(tool) for tool in TOOLS]
    agent = Agent(model, name="bench", instructions=INSTRUCTIONS, tools=steps, capabilities=[DBOSDurability()])

    @DBOS.workflow()
    async def run(text):
        return (await agent.run(text, usage_limits=UsageLimits(request_limit=200))).output

    DBOS.launch()
    return run, None
