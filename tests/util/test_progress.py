"""Long calls show a bar where someone is watching, and nothing anywhere else."""

import io
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr

import dask
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays._util import progress as module
from gpuarrays._util.progress import progress
from tests.support import files

ERASE_LINE, SHOW_CURSOR = "\x1b[2K", "\x1b[?25h"


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def wait_for(self, text):
        deadline = time.monotonic() + 30
        while text not in self.getvalue():
            assert time.monotonic() < deadline, self.getvalue()
            time.sleep(0.005)


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(module, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(module, "_REDRAW_SECONDS", 0.005)
    return Terminal()


def test_nested_calls_share_one_bar_which_a_failure_erases(terminal):
    def fail():
        with progress("outer"), progress("inner") as advance:
            advance(0.5)
            terminal.wait_for(" 50%")
            raise KeyboardInterrupt

    with redirect_stderr(terminal), pytest.raises(KeyboardInterrupt):
        fail()
    assert "inner" not in terminal.getvalue()
    assert all(part in terminal.getvalue() for part in ("outer (", "━"))
    assert terminal.getvalue().endswith(ERASE_LINE)
    assert SHOW_CURSOR in terminal.getvalue()
    assert not module._steps


def test_a_message_goes_above_the_bar(terminal):
    with redirect_stderr(terminal):
        with progress("work"):
            terminal.wait_for("work (")
            print("take care", file=sys.stderr)
            with progress("inner") as advance:
                assert advance is not None
        assert sys.stderr is terminal
    assert f"{ERASE_LINE}take care\n" in terminal.getvalue()


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_work_goes_on_when_its_terminal_has_closed(terminal):
    with redirect_stderr(terminal):
        with progress("work"):
            terminal.wait_for("work (")
            terminal.close()
        assert sys.stderr is terminal


def test_a_quick_call_shows_nothing(terminal, monkeypatch):
    monkeypatch.setattr(module, "_QUIET_SECONDS", 600)
    with redirect_stderr(terminal), progress("quick") as advance:
        advance(1)
    assert not terminal.getvalue()


def test_logs_other_threads_and_the_setting_get_nothing(terminal):
    def watched():
        with progress("work") as advance:
            return advance is not None

    with redirect_stderr(io.StringIO()):
        assert not watched()
    with redirect_stderr(terminal), ThreadPoolExecutor(1) as pool:
        assert watched()
        assert not pool.submit(watched).result()
        with dask.config.set({"gpuarrays.progress": False}):
            assert not watched()
        with dask.config.set({"gpuarrays.progress": "no"}), pytest.raises(ValueError, match="no'"):
            watched()


def test_calls_report_their_shares_and_give_the_same_results(terminal, tmp_path, monkeypatch):
    _, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    slide, heard = ga.open(tmp_path / "a.tif", device="cpu"), {}
    small = slide.thumbnail(50)
    monkeypatch.setattr(module._Step, "advance", lambda step, at: heard.update({step.title: at}))
    with redirect_stderr(terminal):
        ga.to_zarr(slide, tmp_path / "a.zarr")
        assert_array_equal(slide.thumbnail(50), small)
        ga.patches([slide, slide], 32, tissue=0)
    assert heard == {"writing Zarr": 1, "making a thumbnail": 1, "finding tissue": 0.5}
    assert_array_equal(np.moveaxis(ga.open(tmp_path / "a.zarr", device="cpu")[0], 0, -1), pixels)


def test_a_cluster_shows_its_start_and_a_plain_compute(terminal):
    with redirect_stderr(terminal), ga.cluster(device="cpu", n_workers=1, dashboard_address=None):
        assert dask.delayed(time.sleep)(0.5).compute() is None
    assert "starting workers (" in terminal.getvalue()
    assert "computing (" in terminal.getvalue()


def test_a_notebook_gets_one_output_which_ends_empty():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    pytest.importorskip("ipykernel")
    code = """
import time
from gpuarrays._util import progress as module
module._QUIET_SECONDS, module._REDRAW_SECONDS = 0, 0.01
with module.progress("work") as advance:
    advance(0.5)
    time.sleep(1)
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    shown = []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, *others):
            shown.append(message["content"].get("data", {}).get("text/html", ""))
            return super().process_message(message, *others)

    (cell,) = Client(notebook).execute().cells
    assert any("work (" in text and " 50%" in text for text in shown)
    assert [output.get("data") for output in cell.outputs] == [{"text/plain": ""}]
