"""What the checks share: a broken law, and the search for the smallest case that breaks one."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis import strategies as st
from hypothesis.errors import Flaky

from openagents import ConfigError

T = TypeVar("T")


class Broken(Exception):
    """A law, how it was broken, and the `story` of the case. A `stuck` case is too slow to shrink."""

    def __init__(self, law: str, detail: str, cause: BaseException | None = None, *, stuck: bool = False) -> None:
        super().__init__(law, detail)
        self.law, self.detail, self.cause, self.stuck = law, detail, cause, stuck
        self.story: list[str] = []
        self.case: Any = None

    def report(self, subject: str, snippet: str = "") -> AssertionError:
        parts = [
            f"{subject} breaks the law: {self.law}.\n{self.detail}",
            "\n".join(f"  {x}".rstrip() for x in self.story),
        ]
        parts += [f"To reproduce:\n\n{snippet}"] if snippet else []
        error = AssertionError("\n\n".join(filter(None, parts)))
        error.__cause__ = self.cause
        return error


def attempt(test: Callable[[T], object], case: T) -> Broken | None:
    try:
        test(case)
    except Broken as broken:
        broken.case = case
        return broken
    return None


def first_broken(test: Callable[[T], object], cases: Iterable[T]) -> Broken | None:
    return next(filter(None, (attempt(test, case) for case in cases)), None)


def examples(max_examples: int | None) -> int:
    if max_examples is not None and max_examples < 1:
        raise ConfigError(f"max_examples must be at least 1, not {max_examples}.")
    return max_examples or hypothesis.settings().max_examples


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back the warnings that hundreds of deliberate failures would log."""
    logger = logging.getLogger("openagents")
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled


def search(
    cases: st.SearchStrategy[T], test: Callable[[T], object], max_examples: int | None, seed: int | None
) -> Broken | None:
    """The smallest failure that hypothesis finds, under its current profile and seed unless others are given."""
    found: list[Broken] = []

    def each(data: st.DataObject) -> None:
        case = data.draw(cases)  # as an argument it would be printed for every example, huge text and all
        if found and found[-1].stuck:
            return
        if (broken := attempt(test, case)) and (not found or broken.law == found[0].law):
            found.append(broken)
            raise broken

    settings = hypothesis.settings(
        max_examples=examples(max_examples),
        # Every check shares this one test function, so a database would mix up their examples.
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
        print_blob=False,
        verbosity=Verbosity.quiet,
        phases=[phase for phase in hypothesis.settings().phases if phase is not Phase.explain],
    )
    run = settings(hypothesis.given(st.data())(each))
    if seed is not None:
        run = hypothesis.seed(seed)(run)
    with suppress(Broken, Flaky):  # a plugin that fails only sometimes has still failed
        run()
    return found[-1] if found else None


def brief(value: object, width: int = 80) -> str:
    """A `repr` that fits on a line."""
    text = repr(value)
    return text if len(text) <= width else f"{text[: width - 30]}... ({len(text):,} characters)"
