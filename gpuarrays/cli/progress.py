"""A progress bar on standard error. In a log, it is a line now and then."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from gpuarrays.cli.output import printable

_LOG_SECONDS = 10


class Pace:
    """Work that an earlier run did counts towards the share that is done, but not the rate."""

    def __init__(self, pixels: int) -> None:
        self._pixels = pixels
        self._first: tuple[float, float] | None = None

    def describe(self, share: float, now: float) -> str:
        start, resumed = self._first = self._first or (now, share)
        if share == resumed or now == start:
            return f"{share:4.0%}"
        speed = (share - resumed) / (now - start)
        left = timedelta(seconds=round((1 - share) / speed))
        return f"{share:4.0%}, {speed * self._pixels / 1e6:,.0f} MPix/s, {left} left"


@contextmanager
def progress_bar(title: str, pixels: int) -> Iterator[Callable[[float], None]]:
    """Yields what to call with the share of the pixels that is done."""
    console, pace, logged = Console(stderr=True), Pace(pixels), None
    title = printable(title)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[pace]}"),
    )
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(title.rpartition("/")[2], total=1, pace="")

        def advance(share: float) -> None:
            nonlocal logged
            text = pace.describe(share, now := time.monotonic())
            bar.update(task, completed=share, pace=text)
            due = share == 1 or now >= (logged := logged or now) + _LOG_SECONDS
            if due and not console.is_terminal:
                print(f"{title}: {text.strip()}", file=sys.stderr, flush=True)
                logged = now

        yield advance
