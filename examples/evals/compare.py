"""Does a calculator help a small model with arithmetic?

    python compare.py http://127.0.0.1:8080/v1    # any Chat Completions server, such as llama-server --jinja

It keeps its runs in experiment.db, so it can be stopped and started again, and writes report.html.
"""

import argparse
import re
from pathlib import Path

import anyio

from openagents import Agent
from openagents.evals import evaluate

INSTRUCTIONS = "Answer in one short sentence."


def correct(output: str, expected: str) -> bool:
    """The expected number is among those in the answer, which may also repeat the question's."""
    numbers = re.findall(r"\d+(?:\.\d+)?", output.replace(",", ""))
    return float(expected) in map(float, numbers)


def tool_calls(result) -> int:
    """A number is only reported: it never fails a row."""
    return result.usage.tool_calls


async def main(api_base: str, model: str) -> None:
    llm = {"provider": "openai_compatible", "api_base": api_base, "model": model, "temperature": 0, "max_tokens": 80}
    variants = {
        "alone": Agent(llm=llm, instructions=INSTRUCTIONS),
        "calc": Agent(llm=llm, instructions=f"Use the calc tool for arithmetic. {INSTRUCTIONS}", tools=["calc"]),
    }
    cases = Path(__file__).with_name("cases.csv")
    # A local server answers one request at a time.
    report = await evaluate(variants, cases, checks=[correct, tool_calls], concurrency=1, store="experiment.db")
    print(report)
    report.save("report.html")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compare a model with and without a calculator.")
    parser.add_argument("api_base")
    parser.add_argument("--model", default="local")
    arguments = parser.parse_args()
    anyio.run(main, arguments.api_base, arguments.model)
