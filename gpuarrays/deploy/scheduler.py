"""The scheduler of `gpuarrays.cluster`, whose HTTP server answers only under a secret path.

A cookie would not do: a browser sends it to every port of the host, other users' among them.
"""

import ipaddress
import secrets
from typing import Any

import distributed
from distributed.comm import get_address_host
from distributed.utils import format_dashboard_link
from tornado import httputil, routing, web

from gpuarrays._util.optional import internal


class Scheduler(distributed.Scheduler):
    """distributed finds some settings by the class's name, so it has to keep this one."""

    http_server: Any

    def __init__(self, *, secret_path: bool, **options: Any) -> None:
        self._prefix = f"/{secrets.token_hex(16)}" if secret_path else ""
        # Without these checks, a renamed method or attribute would leave the dashboard open.
        internal("distributed", distributed.Scheduler, "start_http_server")
        super().__init__(**options)

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        super().start_http_server(*args, **kwargs)  # type: ignore[no-untyped-call]
        if self._prefix:  # The loop has not run since the server began to listen.
            application = internal("tornado", self.http_server, "request_callback")
            self.http_server.request_callback = _Gate(self._prefix, application)

    @property
    def dashboard_link(self) -> str:
        host = self.http_server.address
        if ipaddress.ip_address(host).is_unspecified:
            host = get_address_host(self.address)
        link = format_dashboard_link(f"[{host}]" if ":" in host else host, self.http_server.port)
        if not self._prefix:
            return str(link)
        return f"{link.removesuffix('/status').rstrip('/')}{self._prefix}/status"


class _Gate(routing.Router):
    """Strips the prefix, as a proxy would. dask's pages keep it, in their relative links."""

    def __init__(self, prefix: str, application: web.Application) -> None:
        self._prefix, self._application = prefix, application
        self._own = web.Application(
            # dask's own root redirects to an absolute path, which would lose the prefix.
            [(f"{prefix}/", web.RedirectHandler, {"url": "status", "permanent": False})],
            default_handler_class=_Refusal,
            log_function=lambda _: None,
        )

    def find_handler(
        self, request: httputil.HTTPServerRequest, **kwargs: Any
    ) -> httputil.HTTPMessageDelegate | None:
        if request.path.startswith("/statics/"):  # dask's scripts, some of which it names this way.
            return self._application.find_handler(request, **kwargs)
        cut = len(self._prefix)
        given, page = request.path[: cut + 1], request.path[cut + 1 :]
        if not (secrets.compare_digest(given.encode(), f"{self._prefix}/".encode()) and page):
            return self._own.find_handler(request, **kwargs)
        request.path, request.uri = f"/{page}", request.uri and request.uri[cut:]
        return self._application.find_handler(request, **kwargs)


class _Refusal(web.RequestHandler):
    def prepare(self) -> None:
        self.set_status(403)
        self.set_header("Content-Type", "text/plain")
        self.finish("Open the dashboard_link of the client that ga.cluster() returned.\n")
