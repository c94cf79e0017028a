"""The undo and the reconcile of the tools that change files."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from openagents import Agent, Final, Host, ToolCall, load_config, registry, tool
from tests.tools.helpers import put

pytestmark = pytest.mark.anyio

NAMES = ("write_file", "edit_file", "delete_file")
ODD = b"\xef\xbb\xbfone\r\ncaf\xe9 two\r\n" + "二 two\r\n".encode()


def write(path, content="new"):
    return ToolCall("write_file", {"path": path, "content": content})


def edit(path, old="two", new="2\n二"):
    return ToolCall("edit_file", {"path": path, "old_text": old, "new_text": new, "replace_all": True})


def delete(path):
    return ToolCall("delete_file", {"path": path})


async def script(context):
    for name, params in json.loads(context.input_text):
        yield ToolCall(name, params)
    yield Final([result["error"] or result["result"] for result in context.tool_results])


def as_text(*calls):
    return json.dumps([[call.tool, call.params] for call in calls])


def editor(names=NAMES, *, session=None, hooks=(), more=(), **config):
    tools = [{"type": name, "config": {"root": ".", **config}} for name in names]
    return Agent(llm="mock", pattern=script, tools=[*tools, *more], session=session, hooks=[*hooks])


async def do(agent, *calls):
    return await agent.run(as_text(*calls), session_id="s")


async def reasons(agent, **options):
    standing = await agent.runtime.rewind("s", 0, undo=True, **options)
    return [standing.reasons[call.id] for call in standing]


def tree(folder):
    def entry(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.stat().st_mode, path.is_file() and path.read_bytes()

    return {str(path.relative_to(folder)): entry(path) for path in Path(folder).rglob("*")}


def new_store():
    return registry.get("session_store", "in_memory").target()


@pytest.mark.real
@pytest.mark.parametrize("names", [NAMES, ["workspace"]])
async def test_everything_comes_back_exactly(root, names):
    put(root, {"a": ODD, "sub/b": "中文".encode("utf-16"), "empty": "", "ends": "abcabc"})
    (root / "a").chmod(0o751)
    (root / "sub").chmod(0o711)
    (root / "link").symlink_to("a")
    before = tree(root)
    agent = editor(names)
    await do(agent, edit("a"), edit("link", "2", ""), write("link"), delete("link"), write("link"), delete("a"))
    await do(agent, write("a"), delete("sub/b"), delete("sub"), write("sub"), write("x/y/z"), write("x/w", ""))
    await do(agent, write("empty"), write("ends", "abc"), write("ends", "abc"), write("ends", "abcabcabc"))
    assert {*tree(root)} == {"a", "link", "sub", "x", "x/y", "x/y/z", "x/w", "empty", "ends"}
    standing = await agent.runtime.rewind("s", 0, undo=True)
    assert (standing, len(standing.undone), tree(root)) == ([], 16, before)


@pytest.mark.parametrize("call", [write("a"), edit("a"), delete("a"), write("new")])
async def test_what_somebody_else_has_changed_is_left_alone(root, call):
    put(root, {"a": ODD})
    agent = editor()
    await do(agent, call, write("other"))
    put(root, {call.params["path"]: "theirs"})
    [reason] = await reasons(agent)
    assert "has been changed since" in reason
    assert (root / call.params["path"]).read_text() == "theirs" and not (root / "other").exists()


async def test_a_new_mode_and_a_new_neighbour_are_kept(root):
    put(root, {"a": "old"})
    agent = editor()
    await do(agent, write("a"), write("x/y/z"))
    (root / "a").chmod(0o700)
    put(root, {"x/theirs": ""})
    assert await reasons(agent) == []
    assert tree(root)["a"] == (0o100700, b"old") and {*tree(root)} == {"a", "x", "x/theirs"}


@pytest.mark.real
@pytest.mark.parametrize("target", ["../outside", "inside"])
@pytest.mark.parametrize("call", [write("sub/a"), delete("sub/a"), write("sub/new")])
async def test_an_undo_follows_no_link_that_came_later(root, call, target):
    put(root, {"sub/a": "old"})
    agent = editor()
    await do(agent, call)
    shutil.move(root / "sub", root / target)
    (root / "sub").symlink_to(target)
    before = tree(root.parent)
    [reason] = await reasons(agent)
    assert ("outside the root" if ".." in target else "replaced by a link") in reason
    assert tree(root.parent) == before and str(root) not in reason


@pytest.mark.real
@pytest.mark.parametrize("bound", ["private_paths", "protected_paths", "deny", "root"])
async def test_an_undo_keeps_to_the_bounds_of_its_own_time(root, bound):
    @tool
    class Keeper:
        def __init__(self, host: Host):
            getattr(host, bound, set()).add(root / "a")

        def invoke(self): ...

    put(root, {"a": "old", "sub/a": "new"})
    store = new_store()
    await do(editor(session=store), write("a"))
    before = tree(root)
    config = {"deny": {"deny": ["a"]}, "root": {"root": "sub"}}.get(bound, {})
    [reason] = await reasons(editor(session=store, more=[Keeper], **config))
    assert {"protected_paths": "cannot be changed", "root": "outside the root"}.get(bound, "private") in reason
    assert tree(root) == before


@pytest.mark.real
async def test_the_journal_grows_with_the_change_and_not_with_the_file(root):
    old = b"first\n" + os.urandom(100_000).hex().encode() + b"\nfirst\n"
    put(root, {"a": old})
    agent = editor()
    await do(agent, edit("a", "first", "1st"), write("a", old.decode().replace("first", "1st") + "more"))
    assert [len(record.data) < 1000 for record in await agent.runtime.session_records("s", "saved")] == [True, True]
    assert await reasons(agent) == [] and (root / "a").read_bytes() == old


async def test_what_is_too_large_or_no_file_is_changed_and_stands(root):
    put(root, {"a": "x" * 11, "b": "x" * 11, "c": "x" * 10})
    os.mkfifo(root / "pipe")
    agent = editor(max_bytes=10)
    await do(agent, write("a"), delete("b"), delete("pipe"), delete("c"))
    foreseen = await reasons(agent, dry_run=True)
    assert ["over 10 bytes (max_bytes)" in reason for reason in foreseen] == [True] * 3
    assert await reasons(agent) == foreseen and {*tree(root)} == {"a", "c"}


@pytest.mark.real
@pytest.mark.parametrize(
    ("hooked", "keep_old", "why"), [(True, None, "after_tool"), (False, False, "keep_old is off"), (True, True, "")]
)
async def test_what_a_hook_might_withhold_is_kept_only_if_asked(root, hooked, keep_old, why):
    def after_tool(result): ...

    secret = os.urandom(2000).hex()
    put(root, {"a": secret, "b": secret, "c": secret + " two"})
    agent = editor(["workspace"], hooks=[after_tool] if hooked else [], keep_old=keep_old)
    await do(agent, write("a"), delete("b"), edit("c"), write("d"))
    largest = max(len(record.data) for record in await agent.runtime.session_records("s", "saved"))
    assert (largest < 2000) == bool(why)
    assert [why in reason for reason in await reasons(agent)] == ([True, True] if why else [])
    assert (root / "c").read_text() == secret + " two" and not (root / "d").exists()


async def crashed_after(kind, *calls, without=(), **options):
    """An agent whose session was cut off after its first record of that kind."""
    first = editor(**options)
    await do(first, *calls)
    records = await first.runtime.session_records("s")
    kept = records[: [record.kind for record in records].index(kind) + 1]
    for field in without:
        data = json.loads(kept[-1].data)
        del data[field]
        kept[-1] = kept[-1]._replace(data=json.dumps(data))
    store = new_store()
    store.acquire("s", "test")
    store.append("s", "test", kept, False)
    store.release("s", "test")
    return editor(session=store, **options)


@pytest.mark.real
@pytest.mark.parametrize("call", [write("a"), edit("a"), delete("a")])
@pytest.mark.parametrize("since", ["nothing", "as before", "changed", "a link to outside"])
async def test_a_reconcile_says_only_what_the_file_shows(root, call, since):
    put(root, {"a": ODD, "../outside": ODD})
    [result] = await do(editor(), call)
    put(root, {"a": ODD})
    agent = await crashed_after("saved", call)
    if since == "a link to outside":
        (root / "a").unlink(missing_ok=True)
        (root / "a").symlink_to("../outside")
    elif since != "nothing":
        put(root, {"a": ODD if since == "as before" else "theirs"})
    before = tree(root)
    [told] = await agent.resume("s")
    assert {"nothing": result, "as before": "did not take effect"}.get(since, "unknown") in told
    assert len((await agent.runtime.session("s")).in_doubt) == (since in ("changed", "a link to outside"))
    assert tree(root) == before


async def test_a_call_that_began_before_its_tool_saved_anything_stays_in_doubt(root):
    agent = await crashed_after("start", write("a"), without=["can_reconcile"])
    [told] = await agent.resume("s")
    assert "unknown" in told and (await agent.runtime.session("s")).in_doubt


async def test_sessions_that_edit_one_file_at_once_all_land(root):
    put(root, {"a": "abcdef"})
    agent = editor()
    async with anyio.create_task_group() as tasks:
        for letter in "abcdef":
            tasks.start_soon(agent.run, as_text(edit("a", letter, letter.upper())))
    assert (root / "a").read_text() == "ABCDEF"


async def test_a_file_that_is_changed_while_the_call_saves_is_left_alone(root):
    class Meddling(type(new_store())):
        def append(self, session_id, owner, records, durable):
            if any(record.kind == "saved" for record in records):
                put(root, {"a": "somebody else's"})
            super().append(session_id, owner, records, durable)

    put(root, {"a": "old"})
    [told] = await do(editor(session=Meddling()), write("a"))
    assert "left alone" in told and [data for _, data in tree(root).values()] == [b"somebody else's"]


def test_the_tools_work_with_no_run(root):
    host = Host(load_config({}))
    writer, replacer, deleter = (registry.get("tool", name).target(host, root) for name in NAMES)
    assert writer.invoke("x/a", "one") == 'Wrote 3 bytes to "x/a".'
    replacer.invoke("x/a", "one", "two")
    assert (root / "x/a").read_text() == "two"
    deleter.invoke("x/a")
    assert {*tree(root)} == {"x"}


@pytest.mark.real
@pytest.mark.filterwarnings("error:check_tool")
@pytest.mark.parametrize("name", [*NAMES, "workspace"])
def test_they_keep_the_laws(root, name):
    from hypothesis import strategies as st

    from openagents.testing import check_tool

    root /= "work"  # hypothesis writes to the working folder
    put(root, {"a": ODD, "sub/b": "two two"})
    (root / "link").symlink_to("a")
    (root / "hollow").mkdir()
    before = tree(root)
    arguments = {"path": st.sampled_from(["a", "sub/b", "link", "hollow", "x/y/z", "sub"])}
    if name in ("edit_file", "workspace"):
        arguments |= {"old_text": st.sampled_from(["one\n", "two"])}
    config = {"root": "work", **({"exclude": ["execute_command", "grep_files"]} if name == "workspace" else {})}
    check_tool({"type": name, "config": config}, arguments=arguments, world=lambda: tree(root), max_examples=10)
    assert tree(root) == before


KILLED = """
import os, signal, sys
import anyio
from tests.tools.test_undoing_files import *

steps = iter(range(int(sys.argv[1]), -1, -1))

def step():
    if next(steps) == 0:
        os.kill(os.getpid(), signal.SIGKILL)

def around(function):
    def wrapped(*arguments, **options):
        step()
        function(*arguments, **options)
        step()
    return wrapped

agent = editor(session={"type": "sqlite", "config": {"path": "../s.db", "lease_ms": 200}})
Path.replace, Path.rmdir = around(Path.replace), around(Path.rmdir)
anyio.run(do, agent, write("x/y"), edit("a"))
anyio.run(reasons, agent)
"""


@pytest.mark.real
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("step", range(8))
async def test_a_killed_process_leaves_nothing_behind_and_needs_no_person(root, step):
    put(root, {"a": ODD})
    before = tree(root)
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    assert subprocess.run([sys.executable, "-c", KILLED, str(step)], env=environment).returncode == -9
    async with editor(session={"type": "sqlite", "config": {"path": "../s.db"}}) as agent:
        assert await reasons(agent) == []
        assert (await agent.runtime.session("s")).in_doubt == []
    assert tree(root) == before
