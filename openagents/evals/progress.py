"""A progress bar for a terminal or a notebook. Anywhere else, such as in a log, there is none."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module

REDRAW_S = 0.2
Draw = Callable[[int, str], None]


@contextmanager
def progress_bar(total: int, is_wanted: bool) -> Iterator[Callable[[bool], None]]:
    """Yields the function to call with each row's `passed`."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    is_notebook = hasattr(shell, "kernel")
    if not (is_wanted and (is_notebook or (sys.stderr and sys.stderr.isatty()))):
        yield lambda passed: None
        return
    done, failed, drawn_at = 0, 0, 0.0
    with (_in_notebook if is_notebook else _in_terminal)(total) as draw:

        def advance(passed: bool) -> None:
            nonlocal done, failed, drawn_at
            done, failed = done + 1, failed + (not passed)
            if done == total or time.monotonic() > drawn_at + REDRAW_S:
                drawn_at = time.monotonic()
                draw(done, f"{done:,} of {total:,} rows, {failed:,} failed")

        draw(0, f"0 of {total:,} rows")
        yield advance


@contextmanager
def _in_notebook(total: int) -> Iterator[Draw]:
    handle = import_module("IPython.display").display({"text/plain": ""}, raw=True, display_id=True)

    def draw(done: int, words: str) -> None:
        bar = f'<progress value="{done}" max="{total}"></progress> {words}'
        handle.update({"text/html": bar, "text/plain": words}, raw=True)

    yield draw


@contextmanager
def _in_terminal(total: int) -> Iterator[Draw]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeRemainingColumn

    columns = BarColumn(), "{task.description}", TimeRemainingColumn(elapsed_when_finished=True)
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=4) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, words: bar.update(task, completed=done, description=words)
