"""Progress bars on standard error. In a log, each is a line now and then."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from gpuarrays._util.progress import Pace
from gpuarrays._util.settings import flag_setting
from gpuarrays.cli.output import print_line
from gpuarrays.slide.text import printable

_LOG_SECONDS = 10


class Bars(Progress):
    """One for each conversion that is running. Lines that are printed meanwhile go above them."""

    def __init__(self) -> None:
        console = Console(stderr=True, soft_wrap=True)  # Or it would break paths across lines.
        self._wanted = flag_setting("progress")
        super().__init__(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[pace]}"),
            console=console,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            disable=not (self._wanted and console.is_terminal),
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
            if due and self._wanted and not self.console.is_terminal:
                print_line(f"{title}: {text.strip()}", sys.stderr)
                logged = now

        try:
            yield advance
        finally:
            self.remove_task(task)
