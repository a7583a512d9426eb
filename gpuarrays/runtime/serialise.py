"""Lets CuPy blocks cross between workers, and spill, with neither rmm nor numba installed."""

import sys


def pickle_cupy_blocks() -> None:
    """Make distributed pickle CuPy arrays in this process, if it is in use here.

    Its own serialiser imports rmm or numba, and fails without trying pickle when both are absent.
    CuPy's pickle makes the same one copy to the host, and the receiver needs no set-up.
    """
    if "distributed" in sys.modules:
        from distributed.protocol import dask_serialize

        dask_serialize.register_lazy("cupy", lambda: None)
