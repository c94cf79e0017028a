"""Broken patterns are caught, each under the law that it breaks, and correct ones are not."""

import pytest

from openagents import registry
from openagents.testing import check_pattern, laws
from tests.testing import gallery, sound

# At least one a law runs by default, with the rest under `-m real`.
QUICK = [
    "waits_for_every_tool_to_succeed",
    "forgets_a_blank_reply",
    "assumes_that_tools_succeed",
    "runs_only_the_first_call",
    "makes_up_a_reference",
    "tells_the_model_the_date",
    "checks_one_answer_in_ten",
    "sends_again_when_the_outcome_is_unknown",
    "KeepsTheQuestionOnSelf",
    "CountsRoundsOnSelf",
    "apologizes_for_anything",
    "shields_all_of_its_work",
    "loses_the_answer",
    "plans_again_and_resends",
]
BUILTINS = [entry.name for entry in registry.list("pattern") if entry.module.startswith("openagents.")]


def assert_caught(name, seed):
    pattern, law = gallery.BROKEN[name]
    with pytest.raises(AssertionError) as caught:
        check_pattern(pattern, gallery.TOOLS, seed=seed)
    assert str(caught.value).startswith(f'The pattern "{name}" breaks the law: {law}.')


def test_every_law_has_a_broken_pattern():
    named = ["ENDS", "ACTIONS", "ERRORS", "REQUESTS", "RESUMES", "REPEATS", "SESSIONS", "CANCELS", "ANSWERS"]
    assert {gallery.BROKEN[name][1] for name in QUICK} == {getattr(laws, name) for name in named}


@pytest.mark.parametrize("name", QUICK)
def test_a_broken_pattern_is_caught(name):
    assert_caught(name, seed=0)


@pytest.mark.real
@pytest.mark.parametrize("name", QUICK)
def test_a_broken_pattern_is_caught_under_ten_seeds(name):
    for seed in range(1, 11):
        assert_caught(name, seed)


@pytest.mark.real
@pytest.mark.parametrize("name", [name for name in gallery.BROKEN if name not in QUICK])
def test_the_rest_of_the_gallery_is_caught(name):
    assert_caught(name, seed=0)


@pytest.mark.real
@pytest.mark.parametrize("name", ["best_of_three", "journals_chance_and_time"])
def test_a_correct_pattern_passes_a_short_check(name):
    check_pattern(sound.SOUND[name], sound.TOOLS, max_examples=1)


@pytest.mark.real
@pytest.mark.parametrize("name", sound.SOUND)
def test_a_correct_pattern_passes(name):
    check_pattern(sound.SOUND[name], sound.TOOLS, max_examples=20)


@pytest.mark.parametrize(
    ("name", "is_short"), [("react", True), *(pytest.param(name, False, marks=pytest.mark.real) for name in BUILTINS)]
)
def test_a_builtin_passes(name, is_short):
    max_examples = 1 if is_short else None
    check_pattern(name, tools=["calc", {"type": "write_file", "config": {"root": "."}}], max_examples=max_examples)
