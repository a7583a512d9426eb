"""The client of `gpuarrays.cluster`. It is apart because importing distributed takes a while."""

import atexit
import os
from contextlib import ExitStack
from typing import Any

from distributed import Client


class OwningClient(Client):
    """Closing it also stops the workers and the scheduler."""

    _owned: ExitStack | None = None

    def own(self, resources: ExitStack) -> None:
        self._owned, self._owner = resources, os.getpid()
        atexit.register(self._close_at_exit)  # Before distributed closes the scheduler under it.

    def close(self, *args: Any, **kwargs: Any) -> Any:
        atexit.unregister(self._close_at_exit)
        with self._owned or ExitStack():
            return Client.close(self, *args, **kwargs)

    def shutdown(self) -> None:
        self.close()

    def _close_at_exit(self) -> None:
        if os.getpid() == self._owner:
            self.close()
