import csv
import random
from statistics import fmean

import pytest

from openagents import Agent, Reply
from openagents.evals import evaluate
from openagents.evals.estimates import difference_interval, rate_interval

SIMULATIONS = 1000


@pytest.mark.real
@pytest.mark.anyio
async def test_the_leaderboard_of_tau_bench(shared):
    rewards = {}
    with open(shared / "tau-bench/rewards.csv", newline="") as file:
        for row in csv.DictReader(file):
            rewards.setdefault(row["task"], []).append(row["reward"])

    async def recorded(request):
        return Reply(rewards[request.messages[-1].text].pop())

    cases = [{"input": task} for task in rewards]
    report = await evaluate(Agent(llm=recorded), cases, [lambda output: float(output) == 1], repeats=4)
    assert report.summary["assistant"]["pass_hat_k"] == pytest.approx({1: 0.42, 2: 0.273, 3: 0.22, 4: 0.2}, abs=5e-4)


@pytest.mark.real
@pytest.mark.parametrize(
    ("cases", "repeats", "a", "b"), [(50, 4, 0.4, 0.6), (20, 1, 1, 1), (30, 4, 4.5, 0.5), (20, 8, 2, 2)]
)
def test_the_intervals_cover_the_truth_95_times_in_100(cases, repeats, a, b):
    """Each case has its own chance, from Beta(a, b). The second variant has four fifths of it."""
    rng, truth, rate_hits, difference_hits = random.Random(1), a / (a + b), 0, 0

    def observed(chance):
        return sum(rng.random() < chance for _ in range(repeats)) / repeats

    for _ in range(SIMULATIONS):
        pairs = [(observed(chance := rng.betavariate(a, b)), observed(chance * 0.8)) for _ in range(cases)]
        low, high = rate_interval(rates := [first for first, _ in pairs], repeats)
        assert low <= fmean(rates) <= high
        rate_hits += low <= truth <= high
        low, high = difference_interval([second - first for first, second in pairs])
        difference_hits += low <= -0.2 * truth <= high
    print(rate_hits / SIMULATIONS, difference_hits / SIMULATIONS)
    assert 0.93 <= rate_hits / SIMULATIONS <= 0.985 and 0.93 <= difference_hits / SIMULATIONS < 1
