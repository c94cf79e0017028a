"""`attach`, `stop`, `rewind`, `fork`, the filters of `sessions`, and going back in `chat`."""

import pytest

from tests.cli.helpers import done, read_until, start


@pytest.fixture
def refunded(cli, config):
    """A session of two turns, the second of which had a side effect."""
    cli("chat", config, "--session", "s", stdin=b"hello\n/tool refund 7\ny\n")
    assert done(config) == ["7"]


def inputs(cli, config, session="s"):
    return [turn["input"] for turn in cli("sessions", config, "--session", session, "--json").json]


@pytest.mark.real
def test_rewind_and_fork_list_the_calls_that_stand(cli, config, refunded):
    forked = cli("fork", config, "--session", "s", "--to", "t", "--turn", 1, "--json").json
    assert (forked["session_id"], forked["turns"], [call["tool"] for call in forked["calls"]]) == ("t", 1, ["refund"])
    assert cli("fork", config, "--session", "s", "--to", "u").out == 'Session "u" begins with 2 turns.\n'
    assert "not undone:\n  refund" in cli("fork", config, "--session", "s", "--to", "v", "--turn", 1).out
    assert "exists" in cli("fork", config, "--session", "s", "--to", "u").err
    assert cli("rewind", config, "--session", "s", "--turn", 9).status == 1
    assert 'not undone:\n  refund(order="7")' in cli("rewind", config, "--session", "s", "--turn", 1).out
    assert inputs(cli, config) == inputs(cli, config, "t") == ["hello"]
    assert "Input: hello" in cli("trace", config, "--session", "s").out
    assert 'no session "x"' in cli("rewind", config, "--session", "x", "--turn", 0).err


@pytest.mark.real
def test_chat_retries_and_undoes(cli, config, refunded):
    chat = cli("chat", config, "--session", "s", stdin=b"/undo\n/retry\n")
    assert (chat.status, inputs(cli, config), done(config)) == (0, ["hello"], ["7"])
    assert 'refund(order="7")' in chat.err and "hello" in chat.out
    assert "no turn to retry" in cli("chat", config, "--session", "s", stdin=b"/undo\n/retry\n").err


@pytest.mark.real
def test_attach_and_stop_a_paused_run(cli, config):
    cli("run", config, "/tool refund 7", "--session", "s")
    attached = cli("attach", config, "--session", "s", "--json")
    assert (attached.status, attached.json["calls"][0]["tool"]) == (3, "refund")
    assert [cli("stop", config, "--session", "s", "--json").json["stopped"] for _ in range(2)] == [True, False]
    assert cli("attach", config, "--session", "s").status == 1
    answer = cli("run", config, "hello", "--session", "s").out
    assert cli("attach", config, "--session", "s")[:2] == (0, answer)
    assert done(config) == []


@pytest.mark.real
def test_sessions_are_filtered_and_paged(cli, config):
    for name, text, tenant in ("a", "hi", "x"), ("b", "/tool refund 7", "x"), ("c", "hi", "y"):
        cli("run", config, text, "--session", name, "--metadata", f"tenant={tenant}")

    def listed(*options):
        return "".join(info["session_id"] for info in cli("sessions", config, "--json", *options).json)

    assert (listed("--status", "paused"), listed("--metadata", "tenant=x")) == ("b", "ba")
    assert (listed("--limit", 2), listed("--limit", 2, "--before", "b")) == ("cb", "a")
    assert (listed("--search", "REFUND"), listed("--search", "refund", "--metadata", "tenant=y")) == ("b", "")
    assert "/tool refund" in cli("sessions", config, "--search", "refund").out
    assert "No session matches" in cli("sessions", config, "--search", "zebra").err
    assert cli("sessions", config).out.split()[6:9] == ["TOKENS", "COST", "DETAIL"]
    assert 'Did you mean "paused"' in cli("sessions", config, "--status", "pased").err
    assert "No session matches" in cli("sessions", config, "--status", "closed").err


@pytest.mark.real
def test_a_run_of_another_process_is_followed_and_stopped(cli, config):
    with start("run", config, "/tool wait", "--session", "s") as running:
        try:
            read_until(running.stderr, "waiting")
            assert cli("sessions", config).out.split()[-1] == "running"
            with start("attach", config, "--session", "s") as following:
                read_until(following.stderr, "→ wait")
                assert "was stopped" in cli("stop", config, "--session", "s", "--grace-s", 0).out
                assert (following.wait(30), running.wait(30)) == (1, 1)
        finally:
            running.kill()
    assert (done(config), cli("sessions", config, "--json").json[0]["status"]) == ([], "closed")
