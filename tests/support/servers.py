"""Servers on loopback: moto's S3, and an HTTP server that can be made to fail."""

import gzip
import html
import http.server
import re
import socket
import struct
import subprocess
import sys
import threading
import time
import uuid
from collections import namedtuple
from urllib.parse import quote, unquote

import fsspec
import pytest

SECRET = "dummy-secret"

Request = namedtuple("Request", "method path query headers")


def s3_options(port):
    place = {"endpoint_url": f"http://127.0.0.1:{port}", "region_name": "eu-west-1"}
    return {"key": "dummy", "secret": SECRET, "client_kwargs": place}


@pytest.fixture
def loopback(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture(scope="session")
def options():
    """Of a moto server."""
    for module in ("moto", "s3fs"):
        pytest.importorskip(module)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with socket.socket() as client:
                    if not client.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.05)
            yield s3_options(port)
        finally:
            server.terminate()


@pytest.fixture
def s3(options, loopback):
    return fsspec.filesystem("s3", use_listings_cache=False, **options)


@pytest.fixture
def bucket(s3):
    s3.mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


@pytest.fixture
def web(tmp_path, loopback):
    """It serves `tmp_path`, which an S3 client sees as the bucket of the same name."""
    pytest.importorskip("aiohttp")
    with Web(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.ended.set()
        server.shutdown()


class Web(http.server.ThreadingHTTPServer):
    """`fault` maps a request to None, a status, or one of the names in `_Handler.do_GET`."""

    request_queue_size = 128
    index = None
    """The page of every folder, in place of a true one."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.requests, self.ended = folder, [], threading.Event()
        self.fault = lambda request: None
        self.url = f"http://127.0.0.1:{self.server_port}/{folder.name}"

    def fail(self, *faults):
        """The next requests meet these, one each."""
        left = iter(faults)
        self.requests.clear()
        self.fault = lambda request: next(left, None)

    def always(self, fault):
        self.requests.clear()
        self.fault = lambda request: fault

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        path, _, query = self.path.partition("?")
        request = Request(self.command, unquote(path), query, self.headers)
        self.server.requests.append(request)
        self.fault = fault = self.server.fault(request)
        file = self.server.folder / request.path[1:].partition("/")[2]
        if isinstance(fault, int):
            self._refuse(fault)
        elif fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        elif fault == "silence":
            self.server.ended.wait(60)
        elif fault == "login page":
            self._send(200, b"<html>Log in</html>", {"Content-Type": "text/html"})
        elif len(file.name) > 255:
            self._refuse(404)
        elif "list-type" in query:
            self._send(200, b"<ListBucketResult><KeyCount>0</KeyCount></ListBucketResult>")
        elif file.is_dir() and not path.endswith("/"):
            self._send(301, b"", {"Location": f"{path}/?{query}".rstrip("?")})
        elif file.is_dir():
            names = ["../", "?C=N", *(quote(p.name) + "/" * p.is_dir() for p in file.iterdir())]
            links = "".join(f'<a href="{html.escape(name)}">link</a>' for name in names)
            self._send(
                200, f"<html>{self.server.index or links}".encode(), {"Content-Type": "text/html"}
            )
        elif file.is_file():
            self._send_file(file)
        else:
            self._refuse(404)

    def do_HEAD(self):
        self.do_GET()

    def _send_file(self, file):
        data, fault = file.read_bytes(), self.fault
        headers = {"ETag": f'"{file.stat().st_mtime_ns:x}"', "Content-Type": "image/tiff"}
        if fault == "stored gzip" or (
            fault == "gzip" and "gzip" in self.headers["Accept-Encoding"]
        ):
            data, headers["Content-Encoding"] = gzip.compress(data, 1, mtime=0), "gzip"
        if fault == "mislabelled":
            headers |= {"Content-Type": "text/html", "Content-Encoding": "utf-8"}
        asked = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if not asked or fault == "no ranges":
            return self._send(200, data, headers)
        start = int(asked[1]) if asked[1] else len(data) - int(asked[2])
        stop = min(int(asked[2]) + 1, len(data)) if all(asked.groups()) else len(data)
        if start >= len(data):
            return self._refuse(416)
        stop = min(stop, start + 100_000) if fault == "small parts" else stop
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return self._send(206, data[start:stop], headers)

    def _refuse(self, status):
        """As S3 does, it repeats what it was sent."""
        code = {403: "AccessDenied", 404: "NoSuchKey", 416: "InvalidRange", 503: "SlowDown"}
        sent = html.escape(f"{self.path} {self.headers.get('Authorization', '').split('/')[0]}")
        error = f"<Code>{code.get(status, 'InternalError')}</Code><Message>{sent}</Message>"
        self._send(status, f"<Error>{error}</Error>".encode())

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if self.fault == "trickle":
            while not self.server.ended.wait(0.02):
                self.wfile.write(b"\0")
        elif self.fault in ("short", "stall"):
            self.wfile.write(body[: len(body) // 2])
            self.server.ended.wait(60 * (self.fault == "stall"))
            self.close_connection = True
        else:
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
