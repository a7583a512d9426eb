"""Threads may build graphs at the same time."""

import subprocess
import sys

from tests.support import files

BOTH_AT_ONCE = """
import sys, threading, time
from dataclasses import replace
from dask.tokenize import tokenize
import gpuarrays as ga
from gpuarrays.graph.find_source import source_of

source = source_of(ga.open(sys.argv[1], device="cpu")[0])
other = threading.Thread(target=lambda: replace(source).token)

class Within:
    def __dask_tokenize__(self):
        other.start()
        time.sleep(0.2)
        return replace(source).token

tokenize(Within())
other.join()
"""


def test_a_token_can_be_made_within_dasks_lock_while_another_thread_waits_for_it(tmp_path):
    path, _ = files.jpeg_tiff(tmp_path / "a.tif")
    assert subprocess.run([sys.executable, "-c", BOTH_AT_ONCE, path], timeout=40).returncode == 0
