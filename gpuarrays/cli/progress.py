"""Progress bars on standard error. In a log, each is a line now and then."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from gpuarrays.cli.output import print_line, printable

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


class Bars(Progress):
    """One for each conversion that is running. Lines that are printed meanwhile go above them."""

    def __init__(self) -> None:
        console = Console(stderr=True, soft_wrap=True)  # Or it would break paths across lines.
        super().__init__(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[pace]}"),
            console=console,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            disable=not console.is_terminal,
        )

    @contextmanager
    def bar(self, title: str, pixels: int) -> Iterator[Callable[[float], None]]:
        """Yields what to call with the share of the pixels that is done."""
        pace, logged, title = Pace(pixels), None, printable(title)
        task = self.add_task(title.rpartition("/")[2], total=1, pace="")

        def advance(share: float) -> None:
            nonlocal logged
            text = pace.describe(share, now := time.monotonic())
            self.update(task, completed=share, pace=text)
            due = share == 1 or now >= (logged := logged or now) + _LOG_SECONDS
            if due and not self.console.is_terminal:
                print_line(f"{title}: {text.strip()}", sys.stderr)
                logged = now

        try:
            yield advance
        finally:
            self.remove_task(task)
