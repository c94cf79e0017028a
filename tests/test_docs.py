"""The manual's Python blocks run, its JSON blocks load, and its links and lists match the product."""

import ast
import asyncio
import inspect
import json
import os
import re
import subprocess
import sys
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import import_module
from pathlib import Path

import pytest

import openagents
from openagents import ConfigError, load_config
from tests.tools.reference import PAGE as REFERENCE
from tests.tools.reference import api
from tests.tools.reference.markdown import anchor

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE_PAGES = sorted(ROOT.glob("examples/*/README.md"))
BLOCK = re.compile(r"^(<!-- no-run -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)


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


class OrderModel(BaseHTTPRequestHandler):
    """A Chat Completions server whose model looks up order 7, and answers with what the tool said."""

    def do_POST(self):
        last = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]
        call = {"id": "1", "type": "function", "function": {"name": "order_status", "arguments": '{"order_id": 7}'}}
        message = {"content": last["content"]} if last["role"] == "tool" else {"tool_calls": [call]}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode())


@pytest.fixture
def model_url():
    with HTTPServer(("127.0.0.1", 0), OrderModel) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.real
def test_the_tutorial_can_be_followed(tmp_path, model_url):
    env = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}",
        "PYTHONPATH": str(ROOT),
        "OLLAMA_HOST": model_url,
        "OPENAI_BASE_URL": f"{model_url}/v1",
    }
    printed = ""
    for block in blocks(ROOT / "docs/tutorial.md", "py", "json5", "console"):
        if not block.startswith("$ "):
            name = block.split()[1]
            (tmp_path / name).write_text(block, encoding="utf-8")
            continue
        for step in re.split(r"^\$ ", block, flags=re.M)[1:]:
            command, _, shown = step.partition("\n")
            done = subprocess.run(command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True)
            assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
            expected = ".*".join(map(re.escape, shown.split("...")))
            printed = done.stdout
            assert re.fullmatch(expected, printed, re.S), f"{command}\n{printed}"
    assert "passed" in printed, "The tutorial ends with its test."


def test_the_developer_guide_matches_the_source():
    guide = (ROOT / "docs/development.md").read_text(encoding="utf-8")
    [quoted] = [code for _, language, code in BLOCK.findall(guide) if language == "python"]
    assert quoted in (ROOT / "openagents/builtins/patterns/react.py").read_text(encoding="utf-8")
    paths = re.findall(r"`([\w/]+\.py)`", guide)
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / "openagents" / path).exists())] == []


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


@cache
def anchors(page):
    return [anchor(heading) for heading in re.findall(r"^#+ (.+)$", prose(page), re.M)]


def leads_somewhere(link, page):
    path, _, fragment = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not fragment or anchors(target).count(fragment) == 1)


@pytest.mark.parametrize("page", PAGES + EXAMPLE_PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    links = re.findall(r'(?:\]\(|href="|src=")(?!https?:)([^)"]+)', prose(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_the_manual_stays_a_manual():
    manual = [page for page in PAGES[1:] if page != REFERENCE]
    words = sum(len(page.read_text(encoding="utf-8").split()) for page in manual)
    assert len(manual) <= 20
    assert words <= 30_000, "Leave something out, or move it to a docstring for the reference."


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text(encoding="utf-8")] == []


def test_the_reference_has_every_public_name():
    reference = REFERENCE.read_text(encoding="utf-8")
    modules = [openagents, *(import_module(f"openagents.{name}") for name in api.MODULES)]
    headings = " ".join(re.findall(r"^#+ .+$", reference, re.M))
    shown = {*re.findall(r"\w+", headings), *re.findall(r"`@?(\w+)`", reference)}
    assert [name for module in modules for name in module.__all__ if name not in shown] == []
