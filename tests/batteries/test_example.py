import runpy
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples" / "research_agent" / "run.py"


def test_the_research_example_runs_from_any_folder_without_a_key(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RESEARCH_LLM", raising=False)
    monkeypatch.setattr(sys, "argv", ["run.py", "What is the tilt of the axis?"])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    delegation, search, answer = capsys.readouterr().out.splitlines()
    assert delegation.startswith("[lead] research") and search.startswith("[researcher] search")
    assert answer.startswith('[{"file": "library/seasons.md"') and "23.4 degrees" in answer
