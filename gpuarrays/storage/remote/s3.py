"""S3, through s3fs's client. Its own reads drop the ETag that comes with each range."""

import re
from http import HTTPStatus
from typing import Any

import aiohttp
from botocore import exceptions, parsers

from gpuarrays._util.optional import internal
from gpuarrays._util.process import per_process
from gpuarrays.model import FileKey, Url
from gpuarrays.storage.remote.link import BLOCK, Found, TransientError, is_transient_status
from gpuarrays.storage.remote.watched import (
    CONNECTIONS,
    Watch,
    WatchedLink,
    byte_range,
    private_copy,
)

_STRAY_BYTE = re.compile("[\\ud800-\\udfff]")
"""As a name from a header may hold. Keys are UTF-8, so none has it."""
_BROKEN = (
    aiohttp.ClientConnectionError,
    aiohttp.ClientPayloadError,
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    parsers.ResponseParserError,
)


class S3Link(WatchedLink):
    def __init__(self, url: Url, system: Any, path: str) -> None:
        super().__init__(url, _own(system), path)

    def get(self, part: slice, most: int) -> bytes:
        return self.run(self._contents, part, most)

    def look(self) -> Found:
        return self.run(self._part, 0, BLOCK)

    def read(self, file: FileKey, start: int, stop: int) -> bytes:
        found = self.run(self._part, start, stop)
        self.check(file, found)
        return found.start

    def is_transient(self, error: BaseException) -> bool:
        broken = isinstance(error, _BROKEN) and not isinstance(error, exceptions.SSLError)
        return broken or is_transient_status(_status(error)) or super().is_transient(error)

    async def _answer(self, part: slice) -> Any:
        """None if the object ends before `part`."""
        bucket, key, version = self.system.split_path(self.path)
        if not key or _STRAY_BYTE.search(key):
            raise FileNotFoundError
        request = {"Bucket": bucket, "Key": key, "Range": byte_range(part), "VersionId": version}
        request = {name: value for name, value in request.items() if value} | self.system.req_kw
        try:
            return await internal("s3fs", self.system, "_call_s3")("get_object", **request)
        except OSError as error:
            if _status(error) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return None
            raise

    async def _contents(self, watch: Watch, part: slice, most: int) -> bytes:
        if not (answer := await self._answer(part)):
            return b""
        try:
            return await watch.receive(answer["Body"], most)
        finally:
            answer["Body"].close()

    async def _part(self, watch: Watch, start: int, stop: int) -> Found:
        if not (answer := await self._answer(slice(start, stop))):
            return Found(0, "")
        try:
            stated = answer.get("ContentRange", "").rpartition("/")[2]
            size = int(stated or answer["ContentLength"])
            if not stated and (start or size > stop):
                raise OSError("its server does not serve parts of files (it ignores Range)")
            # Reading on to the end of the body frees the connection for the next request.
            data = await watch.receive(answer["Body"], stop - start + 1)
        finally:
            answer["Body"].close()
        if len(data) != (count := min(stop, size) - start):
            raise TransientError(f"{len(data)} bytes came where {count} were asked for")
        return Found(size, answer.get("ETag", ""), data)


@per_process(maxsize=32)
def _own(system: Any) -> Any:
    """Both s3fs and botocore would repeat each attempt several times."""
    config = {"max_pool_connections": CONNECTIONS, **system.config_kwargs}
    own = private_copy(
        system,
        config_kwargs=config | {"retries": {"total_max_attempts": 1}},
        use_listings_cache=False,
    )
    internal("s3fs", own, "retries")
    own.retries = 1
    return own


def _status(error: BaseException) -> int | None:
    """s3fs turns botocore's error into a built-in, with that as its cause."""
    answer = getattr(error.__cause__ or error, "response", None)
    if not isinstance(answer, dict):
        return None
    status: int | None = answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
    timed_out = answer.get("Error", {}).get("Code") == "RequestTimeout"  # It comes as a 400.
    return HTTPStatus.REQUEST_TIMEOUT if timed_out else status
