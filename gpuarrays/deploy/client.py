"""The client of `gpuarrays.cluster`. It is apart because importing distributed takes a while."""

import atexit
import os
import re
from contextlib import ExitStack
from typing import Any, ClassVar

import dask.config
from distributed import Client

from gpuarrays._util.progress import progress
from gpuarrays.deploy.closing import closing_quietly

_DASHBOARD = re.compile(r'<strong>Dashboard: ?</strong> <a href="([^"]*)".*?</a>')


class OwningClient(Client):
    """Closing it also stops the workers and the scheduler."""

    running: ClassVar[dict["OwningClient", tuple[int, ExitStack]]] = {}
    """With the process that started each, and what it owns."""

    _loops: tuple[Any, ...] = ()
    _link = ""

    @property
    def dashboard_link(self) -> str:
        """Whoever has it can see the dashboard, until the cluster closes."""
        return self._link

    def _repr_html_(self) -> str:
        """Without distributed's links for the scheduler and each worker, which lead nowhere."""
        html = Client._repr_html_(self)
        return _DASHBOARD.sub(lambda link: link[0] if link[1] == self._link else "", html)

    def own(self, resources: ExitStack, scheduler_loop: Any, dashboard_link: str) -> None:
        self.running[self] = os.getpid(), resources
        self._loops, self._link = (self.loop, scheduler_loop), dashboard_link
        atexit.register(self.close)  # Before distributed closes the scheduler under it.

    def get(self, *args: Any, **kwargs: Any) -> Any:
        with progress("computing"):
            return Client.get(self, *args, **kwargs)

    def close(self, *args: Any, **kwargs: Any) -> Any:
        atexit.unregister(self.close)
        owner, resources = self.running.pop(self, (os.getpid(), ExitStack()))
        if owner != os.getpid():  # A forked child leaves its parent's cluster alone.
            self.status = "closed"
            return None
        with closing_quietly(*self._loops), resources:
            resources.callback(_forget_closed_clients)
            return Client.close(self, *args, **kwargs)

    def shutdown(self) -> None:
        self.close()


def _forget_closed_clients() -> None:
    """Closed in the order in which they were made, clients leave dask looking for one."""
    try:
        Client.current()
    except ValueError:
        if dask.config.get("scheduler", None) == "dask.distributed":
            dask.config.set(scheduler=None)
