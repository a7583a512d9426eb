"""Progress bars, which rich draws, in a terminal or a notebook."""

import contextvars
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from gpuarrays._util.optional import loaded
from gpuarrays._util.settings import flag_setting

if TYPE_CHECKING:
    from rich.progress import Progress

Advance = Callable[[float], None]
"""Is called with the share of the work that is done, from 0 to 1."""

_QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.5


def new_bars(**options: Any) -> "Progress":
    """Bars on standard error, each with a field "pace". Lines that are printed go above them."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console = Console(stderr=True, soft_wrap=True)  # Or it would break paths across lines.
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[pace]}"),
        console=console,
        transient=True,
        redirect_stdout=_is_terminal(sys.stdout),
        disable=not (flag_setting("progress") and console.is_terminal),
        **options,
    )


class Pace:
    """Work that an earlier run did counts towards the share that is done, but not the rate."""

    def __init__(self, pixels: int | None = None) -> None:
        self._pixels = pixels
        self._first: tuple[float, float] | None = None

    def describe(self, share: float, now: float) -> str:
        start, resumed = self._first = self._first or (now, share)
        if share <= resumed or now == start:
            return f"{share:4.0%}"
        speed = (share - resumed) / (now - start)
        rate = f", {speed * self._pixels / 1e6:,.0f} MPix/s" if self._pixels else ""
        return f"{share:4.0%}{rate}, {timedelta(seconds=round((1 - share) / speed))} left"


class _Step:
    def __init__(self, title: str) -> None:
        self.title, self.start, self._pace = title, time.monotonic(), Pace()
        self.state: tuple[float, str] | None = None
        """The share that is done, and the words for it."""

    def advance(self, share: float) -> None:
        self.state = share, self._pace.describe(share, time.monotonic())


_steps: list[_Step] = []
"""Those that the main thread is in, outermost first."""


@contextmanager
def progress(title: str) -> Iterator[Advance | None]:
    """Show a bar once the block has taken two seconds, and erase it at the end.

    Yields what to call with the share that is done, or None if nobody is watching. Nested blocks
    share the outermost's bar, which shows the first share that any of them has.
    """
    if not _is_watched():
        yield None
        return
    with ExitStack() as stack:
        _steps.append(step := _Step(title))
        stack.callback(_steps.pop)
        if len(_steps) == 1:
            # The context tells a notebook's kernel which cell the bar belongs to.
            run, ended = contextvars.copy_context().run, threading.Event()
            thread = threading.Thread(target=run, args=(_show, step, ended), daemon=True)
            stack.callback(ended.set)  # Even if an interrupt comes as the thread starts.
            thread.start()
            stack.callback(thread.join)
            stack.callback(ended.set)
        yield step.advance


def _show(step: _Step, ended: threading.Event) -> None:
    if ended.wait(_QUIET_SECONDS):
        return
    bars = new_bars(auto_refresh=False)
    bars.add_task(step.title, total=None, pace="")
    (bar,) = bars.tasks
    # The work goes on if its terminal has closed.
    with suppress(OSError, ValueError), _drawing(bars) as draw:
        while not ended.is_set():
            state = next((each.state for each in _steps.copy() if each.state), None)
            bar.description = f"{step.title} ({time.monotonic() - step.start:.0f} s)"
            bar.total, (bar.completed, bar.fields["pace"]) = (
                (1, state) if state else (None, (0, ""))
            )
            draw()
            ended.wait(_REDRAW_SECONDS)


@contextmanager
def _drawing(bars: "Progress") -> Iterator[Callable[[], object]]:
    if not _in_notebook():
        with bars:
            yield bars.refresh
        return
    # rich's own live display needs ipywidgets, and leaves a dead widget in the saved notebook.
    output = sys.modules["IPython.display"].display(bars, display_id=True)
    yield lambda: output.update(bars)
    output.update({"text/plain": ""}, raw=True)


def _is_watched() -> bool:
    """Tasks, loaders and the viewer work in other threads and processes, and draw nothing."""
    if threading.current_thread() is not threading.main_thread():
        return False
    if multiprocessing.parent_process() or not flag_setting("progress"):
        return False
    return bool(_steps) or _in_notebook() or _is_terminal(sys.stderr)


def _in_notebook() -> bool:
    return hasattr(getattr(loaded("IPython"), "get_ipython", lambda: None)(), "kernel")


def _is_terminal(stream: Any) -> bool:
    with suppress(AttributeError, ValueError):  # It may be None, or closed.
        return bool(stream.isatty()) and os.environ.get("TERM") != "dumb"
    return False
