from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

from tests.benchmarks.task import INSTRUCTIONS, TOOLS


def build(url, option, database):
    set_tracing_disabled(True)
    model = OpenAIChatCompletionsModel("bench", AsyncOpenAI(base_url=url, api_key="unused"))
    agent = Agent(name="bench", instructions=INSTRUCTIONS, model=model, tools=[function_tool(tool) for tool in TOOLS])

    async def run(text):
        return (await Runner.run(agent, text, max_turns=200)).final_output

    async def stream(text):
        events = Runner.run_streamed(agent, text).stream_events()
        raw = [event.data async for event in events if event.type == "raw_response_event"]
        return "".join(data.delta for data in raw if data.type == "response.output_text.delta")

    return run, stream
