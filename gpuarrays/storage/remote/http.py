"""HTTP, on the session of fsspec's file system.

fsspec's own calls take a whole file for a range of it, and any failure for a missing file.
"""

import html
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from http import HTTPStatus
from http.client import responses
from typing import Any, BinaryIO, Self
from urllib.parse import quote, unquote, urljoin, urlsplit

import aiohttp
import yarl

from gpuarrays._util.optional import internal
from gpuarrays._util.process import per_process
from gpuarrays.model import FileKey, Url
from gpuarrays.storage.remote.link import BLOCK, PIECE, Found, TransientError, is_transient_status
from gpuarrays.storage.remote.watched import Watch, WatchedLink, byte_range, private_copy

_SMALL = 1 << 20
"""A file up to this size is read even from a server that only sends it whole."""
_LONGEST_INDEX = 1 << 24
_REMEDY = "Put 'simplecache::' before the URL to download it once."
_NO_RANGES = f"its server does not serve parts of files (it ignores Range). {_REMEDY}"
_ENCODED = f"its server compresses it (Content-Encoding), so parts cannot be read. {_REMEDY}"
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+)")
_COMPRESSED = re.compile(r"gzip|deflate|compress|br\b|zstd", re.IGNORECASE)
_MARKUP = re.compile(rb"(\xef\xbb\xbf)?\s*<")
_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|html)", re.IGNORECASE)
"""Stricter than `_MARKUP`, because a chunk's pixels may start with any byte."""
_HREF = re.compile(r"""<a\s[^<>]*?href=(?:"([^"<>]*)"|'([^'<>]*)'|([^\s"'<>]+))""", re.IGNORECASE)


class HttpLink(WatchedLink):
    def __init__(self, url: Url, system: Any, path: str) -> None:
        super().__init__(url, _own(system), path)

    def __truediv__(self, name: str) -> Self:
        link = super().__truediv__(quote(name))
        link.url = self.url / name
        return link

    def get(self, part: slice, most: int) -> bytes:
        data, rest = self.run(self._contents, part, most)
        while rest and len(data) < most:
            more, rest = self.run(self._contents, rest, most - len(data))
            data += more
        return data

    def look(self) -> Found:
        """With a GET, since a presigned URL allows no HEAD."""
        found = self.run(self._part, 0, BLOCK)
        if found is None:
            raise FileNotFoundError
        return found

    def read(self, file: FileKey, start: int, stop: int) -> bytes:
        data = b""
        while len(data) < stop - start:  # A server may send less of a range than was asked for.
            found = self.run(self._part, start + len(data), stop)
            if found is None or found.obstacle:
                raise OSError(found.obstacle if found else "its server now sends a web page")
            self.check(file, found)
            data += found.start
        return data

    def download(self, found: Found, sink: BinaryIO) -> Found:
        return self.run(self._whole, sink)

    def names(self) -> list[str]:
        """Those that the folder's index page links to."""
        address, page = self.run(self._index)
        links = (html.unescape("".join(href)).strip() for href in _HREF.findall(page))
        folder = _target(address, "").rstrip("/") + "/"
        paths = (_target(address, link) for link in links)
        names = (path.removeprefix(folder) for path in paths if path.startswith(folder))
        return [name for name in names if name.strip("./") and "/" not in name[:-1]]

    def is_transient(self, error: BaseException) -> bool:
        broken = isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError)
        lasting = isinstance(error, aiohttp.ClientSSLError)
        return not lasting and (broken or super().is_transient(error))

    async def _part(self, watch: Watch, start: int, stop: int) -> Found | None:
        """`Found.start` is the range. None stands for a web page."""
        async with self._get(self.path, byte_range(slice(start, stop))) as answer:
            tag, is_html = _tag(answer), answer.content_type == "text/html"
            if answer.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return Found(0, "")
            if _is_compressed(answer):
                return None if is_html else Found(None, tag, obstacle=_ENCODED)
            if answer.status == HTTPStatus.PARTIAL_CONTENT:
                found = await _range_in(answer, watch, start, stop)
                opening = b"" if start else found.start
            else:
                size = answer.content_length
                opening = await watch.receive(
                    answer.content, BLOCK if (size or 0) > _SMALL else _SMALL + 1
                )
                found = Found(len(opening), tag, opening[start:stop])
                if max(size or 0, len(opening)) > _SMALL:
                    found = Found(size, tag, opening[:BLOCK], _NO_RANGES)
            # Some servers call every file that they do not know HTML.
            return None if is_html and _MARKUP.match(opening) else found

    async def _contents(self, watch: Watch, part: slice, most: int) -> tuple[bytes, slice | None]:
        """The bytes that came, and what the server has left out."""
        async with self._get(self.path, asked := byte_range(part)) as answer:
            if answer.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return b"", None
            if asked and (answer.status == HTTPStatus.OK or _is_compressed(answer)):
                raise OSError(_ENCODED if _is_compressed(answer) else _NO_RANGES)
            data = await watch.receive(answer.content, most)
            if answer.content_type == "text/html" and _PAGE.match(data):
                raise OSError("its server sends a web page")
            if not (stated := _CONTENT_RANGE.fullmatch(answer.headers.get("Content-Range", ""))):
                return data, None
            start, stop, _ = part.indices(int(stated[3]))
            if not data or int(stated[1]) != start:
                raise OSError(_NO_RANGES)
            return data, slice(start + len(data), stop) if start + len(data) < stop else None

    async def _whole(self, watch: Watch, sink: BinaryIO) -> Found:
        async with self._get(self.path) as answer:
            while data := await watch.receive(answer.content, PIECE):
                sink.write(data)
            return Found(sink.tell(), _tag(answer))

    async def _index(self, watch: Watch) -> tuple[str, str]:
        folder, mark, query = self.path.partition("?")
        async with self._get(f"{folder.rstrip('/')}/{mark}{query}") as answer:
            if answer.content_type != "text/html":
                raise FileNotFoundError
            page = await watch.receive(answer.content, _LONGEST_INDEX)
            return str(answer.url), page.decode(errors="replace")

    @asynccontextmanager
    async def _get(self, address: str, part: str = "") -> AsyncIterator[aiohttp.ClientResponse]:
        session = await self.system.set_session()
        internal("aiohttp", session, "_retry_connection")
        session._retry_connection = False  # aiohttp would repeat each attempt that is reset.
        options = {"timeout": aiohttp.ClientTimeout(), **self.system.kwargs}
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        headers |= {"Range": part} if part else {}
        # yarl would respell the escapes that a signature covers.
        verbatim = self.system.encoded or bool(re.fullmatch(r"[!-~]*\?[!-~]*", address))
        options |= {"headers": headers, "auto_decompress": not part}
        async with session.get(yarl.URL(address, encoded=verbatim), **options) as answer:
            if error := _error_in(answer):
                raise error
            yield answer


@per_process(maxsize=32)
def _own(system: Any) -> Any:
    return private_copy(system)


async def _range_in(answer: aiohttp.ClientResponse, watch: Watch, start: int, stop: int) -> Found:
    found = Found(None, _tag(answer), obstacle=_NO_RANGES)
    if stated := _CONTENT_RANGE.fullmatch(answer.headers.get("Content-Range", "")):
        first, last, size = map(int, stated.groups())
        if first == start <= last:
            count = min(last + 1, stop, size) - start
            if len(data := await watch.receive(answer.content, count)) < count:
                raise TransientError(f"{len(data)} bytes came where {count} were announced")
            return replace(found, size=size, start=data, obstacle="")
    return found


def _error_in(answer: aiohttp.ClientResponse) -> OSError | None:
    """In the standard's words, since the server's own may repeat the request."""
    status = answer.status
    message = f"the server answers {status} {responses.get(status, '')}".strip()
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        return FileNotFoundError(message)
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return PermissionError(message)
    if is_transient_status(status):
        error, wait = TransientError(message), answer.headers.get("Retry-After", "")
        error.wait = float(wait) if wait.isdecimal() else 0
        return error
    fine = (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT, HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)
    return None if status in fine else OSError(message)


def _tag(answer: aiohttp.ClientResponse) -> str:
    headers = answer.headers
    return headers.get("ETag", "").removeprefix("W/") or headers.get("Last-Modified", "")


def _is_compressed(answer: aiohttp.ClientResponse) -> bool:
    """Uploaders also put the likes of "utf-8" and "aws-chunked" there."""
    return bool(_COMPRESSED.search(answer.headers.get("Content-Encoding", "")))


def _target(page: str, link: str) -> str:
    """The host and the path that a link leads to, or nothing if it is malformed."""
    try:
        parts = urlsplit(urljoin(page, link))
    except ValueError:
        return ""
    return parts.netloc.rpartition("@")[2] + unquote(parts.path, errors="surrogateescape")
