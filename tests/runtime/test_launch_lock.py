"""One thread at a time feeds the GPU."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import NoneType

from gpuarrays.runtime.launch_lock import launching, waiting


def test_one_thread_holds_the_lock_except_while_it_waits():
    active, both_waiting = [], threading.Barrier(2, timeout=30)

    def work():
        active.append(None)
        time.sleep(0.001)
        assert len(active) == 1
        active.pop()

    def task(n):
        with launching():
            work()
            with waiting():
                both_waiting.wait()
                if n % 3 == 0:
                    raise KeyError
            work()

    with ThreadPoolExecutor(8) as pool:
        failures = [future.exception() for future in [pool.submit(task, n) for n in range(30)]]
    assert [type(failure) for failure in failures] == [KeyError, NoneType, NoneType] * 10
