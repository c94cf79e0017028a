"""The manual's Python blocks run, its JSON blocks load, and its links and lists match the product."""

import ast
import asyncio
import inspect
import re
from pathlib import Path
from typing import get_args, get_type_hints

import pytest

import openagents
from openagents import ConfigError, Event, load_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- no-run -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, *languages):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [code for skipped, language, code in found if language in languages and not skipped]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    with asyncio.Runner() as runner:
        for code in blocks(page, "python"):
            result = eval(compile(code, page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace)
            if inspect.iscoroutine(result):
                runner.run(result)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "json", "jsonc")], ids=lambda page: page.name)
def test_json_blocks_load(page, tmp_path, monkeypatch):
    for code in blocks(page, "json", "jsonc"):
        for name in re.findall(r"\$\{(\w+)\}", code):
            monkeypatch.setenv(name, "http://127.0.0.1")
        (tmp_path / "agent.json").write_text(code, encoding="utf-8")
        try:
            load_config(tmp_path / "agent.json")
        except ConfigError as error:
            pytest.fail(f"{code}\n{error}")


@each_page
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text(encoding="utf-8")] == []


def test_every_public_name_and_event_is_documented():
    api, events = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("api.md", "events.md"))
    assert [name for name in openagents.__all__ if not re.search(rf"`@?{name}\b", api)] == []
    assert [name for name in get_args(get_type_hints(Event)["name"]) if f"`{name}`" not in events] == []
