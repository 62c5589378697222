"""The progress bar of `map` and of plans."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def is_wanted(asked: bool | None) -> bool:
    return bool(sys.stderr and sys.stderr.isatty()) if asked is None else asked


@contextmanager
def progress_bar(
    title: str, total: int | None, asked: bool | None
) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes how many are done."""
    if not is_wanted(asked):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(escape(title), total=total)
        yield lambda done: bar.update(task, completed=done)
