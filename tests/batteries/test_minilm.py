"""The vector memory with a real embedding model."""

import itertools
import json
import shutil
import subprocess
import sys

import pytest

from openagents import Agent, ConfigError
from tests.batteries.helpers import Listener

pytestmark = [pytest.mark.real, pytest.mark.anyio]

# No question shares a telling word with its fact.
FACTS = {
    "Which foods make me ill?": "I am severely allergic to peanuts and shellfish.",
    "What vehicle do I own?": "I drive a red Toyota pickup.",
    "What does my sibling do for a living?": "My sister works as a surgeon.",
}
TELL = """
import json, sys
from openagents import Agent

agent = Agent(llm=lambda request: "Noted.", memory=json.loads(sys.argv[1]))
for fact in json.load(sys.stdin):
    agent.run_sync(fact)
"""


def filler():
    people = ["I", "My boss", "Our neighbour", "My friend", "The landlord", "My uncle", "A client", "The coach"]
    acts = [
        "painted the fence",
        "cooked pasta",
        "booked a flight",
        "fixed the printer",
        "read a novel",
        "missed the train",
        "planted tulips",
        "paid the gas bill",
        "went swimming",
        "bought a lamp",
        "watched a film",
        "lost an umbrella",
        "visited a museum",
    ]
    times = [
        "on Monday",
        "last spring",
        "at noon",
        "in 2019",
        "yesterday",
        "in March",
        "twice",
        "at dawn",
        "today",
        "again",
    ]
    return [" ".join(words) + "." for words in itertools.product(people, acts, times)][: 1000 - len(FACTS)]


@pytest.fixture
def vector(tmp_path):
    pytest.importorskip("onnxruntime", reason="needs the onnx extra")

    def reference(**config):
        return {
            "type": "vector",
            "config": {"path": str(tmp_path / "v.db"), "user_id": "ann", **config},
            "on_error": "fail",
        }

    return reference


@pytest.fixture(scope="module")
def thousand(tmp_path_factory):
    """A file that another process, now ended, filled with 1,000 turns."""
    pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    path, turns = tmp_path_factory.mktemp("minilm") / "v.db", filler()
    for number, fact in enumerate(FACTS.values(), 1):
        turns.insert(250 * number, fact)
    assert len(set(turns)) == 1000
    reference = {"type": "vector", "config": {"path": str(path), "user_id": "ann"}, "on_error": "fail"}
    subprocess.run([sys.executable, "-c", TELL, json.dumps(reference)], input=json.dumps(turns), text=True, check=True)
    return path


async def test_a_paraphrased_fact_is_recalled_from_a_thousand_after_a_restart(thousand, vector, tmp_path):
    shutil.copy(thousand, tmp_path / "v.db")
    async with Agent(llm=(llm := Listener()), memory=vector()) as agent:
        for question, fact in FACTS.items():
            await agent.run(question)
            assert f"User: {fact}\nAssistant: Noted." in llm.recalled and len(llm.recalled) == 5


async def test_a_model_may_move_to_a_folder_but_not_change(vector, tmp_path):
    from huggingface_hub import hf_hub_download

    await Agent(llm=(llm := Listener()), memory=vector()).run("I drive a red Toyota pickup. " + "好" * 2000)
    (folder := tmp_path / "my model").mkdir()
    for name in ("tokenizer.json", "onnx/model.onnx"):
        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), folder)
    await Agent(llm=llm, memory=vector(model=str(folder), top_k=1)).run("What vehicle do I own?")
    assert "Toyota" in llm.recalled[0]
    with open(folder / "model.onnx", "ab") as weights:
        weights.write(b"\x32\x01x")  # a doc_string field: still a valid model, but another file
    with pytest.raises(ConfigError, match="cannot be compared"):
        await Agent(llm=llm, memory=vector(model=str(folder))).run("What vehicle do I own?")


async def test_a_folder_without_a_model_says_what_it_needs(vector, tmp_path):
    with pytest.raises(ConfigError, match=r"did not load.*tokenizer\.json"):
        await Agent(llm="mock", memory=vector(model=str(tmp_path))).run("hi")
