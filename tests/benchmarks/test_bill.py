"""The token bill's targets. They are counts, so they do not depend on the machine."""

import asyncio

import pytest

from tests.benchmarks import bill, bill_server, many_tools
from tests.benchmarks.bill_server import WORKLOADS


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "times_floor", "window_use"),
    [("chat", 1.245, 0.5), ("recall", 1.49, 0.42), ("run", 1.13, 0.5)],  # LangChain's chats: 1.26 at 40%, 1.52 at 41%
)
def test_long_work_stays_near_the_floor(name, times_floor, window_use):
    workload = WORKLOADS[name]
    spent = asyncio.run(bill.measure(bill.openagents, workload))
    assert spent.failure is None
    assert spent.results_seen == workload.turns * workload.calls_per_turn
    assert 1 < spent.times_floor <= times_floor
    assert spent.refusals <= 2
    assert spent.window_use >= window_use


@pytest.mark.real
def test_three_of_500_tools_cost_an_eighth_of_sending_them_all():
    deferred = asyncio.run(many_tools.measure(many_tools.CONTESTANTS["OpenAgents"]))
    whole = asyncio.run(many_tools.measure(many_tools.CONTESTANTS["All 500 sent"]))
    assert deferred.searches == 3
    assert deferred.uncached <= whole.uncached / 8


def test_the_server_bills_all_that_follows_a_changed_message():
    model = bill_server.Model(WORKLOADS["chat"])
    a, b, c = ({"role": "user", "content": letter * 369} for letter in "abc")  # 100 tokens each
    totals = []
    for messages in ([a, b], [a, b, c], [a, c, c], [a, b], [b, b], [a] * 321):
        status, _ = model.complete({"messages": messages})
        totals.append((status, model.uncached))
    assert totals == [(200, 200), (200, 300), (200, 500), (200, 500), (200, 700), (400, 700)]


def test_the_server_has_no_cache_for_a_request_with_other_tools():
    model = bill_server.Model(WORKLOADS["chat"])
    request = {"messages": [{"role": "user", "content": "a" * 369}]}
    totals = []
    for offer in ({"tools": ["a"]}, {"tools": ["a"]}, {}, {"tools": ["a"], "tool_choice": "none"}):
        model.complete(request | offer)
        totals.append(model.uncached)
    assert totals == [100, 100, 200, 300]
