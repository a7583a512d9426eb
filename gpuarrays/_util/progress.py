"""A line that shows how a long call is getting on, in a terminal or a notebook."""

import contextvars
import multiprocessing
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta

from gpuarrays._util.optional import loaded
from gpuarrays._util.settings import flag_setting

Advance = Callable[[float], None]
"""Hears what share of the work is done, from 0 to 1."""

_QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.5
_BAR_WIDTH = 20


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
        self.title, self.start, self.state, self._pace = title, time.monotonic(), "", Pace()

    def advance(self, share: float) -> None:
        bar = ("#" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, "-")
        self.state = f" [{bar}] {self._pace.describe(share, time.monotonic())}"


_steps: list[_Step] = []
"""Those that the main thread is in, outermost first."""


@contextmanager
def progress(title: str) -> Iterator[Advance | None]:
    """Show a line once the block has taken two seconds, and erase it at the end.

    Yields what to call with the share that is done, or None if nobody is watching. Nested blocks
    share the outermost's line, which shows the first share that any of them has.
    """
    if not (draw := _screen()):
        yield None
        return
    with ExitStack() as stack:
        _steps.append(step := _Step(title))
        stack.callback(_steps.pop)
        if len(_steps) == 1:
            # The context tells a notebook's kernel which cell the line belongs to.
            run, ended = contextvars.copy_context().run, threading.Event()
            thread = threading.Thread(target=run, args=(_redraw, step, draw, ended), daemon=True)
            stack.callback(ended.set)  # Even if an interrupt comes as the thread starts.
            thread.start()
            stack.callback(thread.join)
            stack.callback(ended.set)
        yield step.advance


def _redraw(step: _Step, draw: Callable[[str], None], ended: threading.Event) -> None:
    if ended.wait(_QUIET_SECONDS):
        return
    with suppress(OSError, ValueError):  # The work goes on if its terminal has closed.
        while not ended.is_set():
            state = next((each.state for each in _steps.copy() if each.state), "")
            draw(f"{step.title} ({time.monotonic() - step.start:.0f} s){state}")
            ended.wait(_REDRAW_SECONDS)
        draw("")


def _screen() -> Callable[[str], None] | None:
    """Tasks, loaders and the viewer work in other threads and processes, and draw nothing."""
    if threading.current_thread() is not threading.main_thread():
        return None
    if multiprocessing.parent_process() or not flag_setting("progress"):
        return None
    shell = getattr(loaded("IPython"), "get_ipython", lambda: None)()
    if hasattr(shell, "kernel"):
        return _Cell().draw
    with suppress(AttributeError, ValueError):  # It may be None, or closed.
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            return _draw_in_terminal
    return None


def _draw_in_terminal(text: str) -> None:
    # The cursor is left at the start, so that a warning replaces the line.
    sys.stderr.write(f"\r{text[: shutil.get_terminal_size().columns - 1]}\x1b[K\r")
    sys.stderr.flush()


class _Cell:
    """One output of a notebook's cell, replaced in place."""

    def __init__(self) -> None:
        self._id: str | None = None

    def draw(self, text: str) -> None:
        update, self._id = bool(self._id), self._id or os.urandom(16).hex()
        display = sys.modules["IPython.display"].display
        display({"text/plain": text}, raw=True, display_id=self._id, update=update)
