"""Finding a scheduler that someone else started."""

import asyncio
import json
import ssl
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuarrays.deploy.keys import find_key
from gpuarrays.errors import ArgumentError, ClusterError

_RETRY_SECONDS = 0.2
_HANG_UP_SECONDS = 1
"""A `gpuarrays.cluster` listens a moment before its key can be found."""
_NO_KEY = (
    "it needs a TLS certificate, its key, and their authority's file; "
    "those of a ga.cluster() are found only by its owner, in the same home folder"
)


def find_scheduler(address: str, security: Any, role: str, seconds: float) -> tuple[str, Any]:
    """Wait for it to answer, and return its address and the `Security` that it took.

    A name that ends in .json is its file. A job may start before its scheduler, when the file is
    absent, or left from the last job.
    """
    from distributed.comm.core import CommClosedError, FatalCommClosedError

    deadline = time.monotonic() + seconds
    if security.require_encryption and "://" not in address and not address.endswith(".json"):
        address = f"tls://{address}"
    try:
        security.get_connection_args(role)
    except OSError as error:
        raise ArgumentError(f"the TLS files cannot be used: {error}") from None
    while True:
        try:
            found = _address_in(Path(address)) if address.endswith(".json") else address
            own = None if security.require_encryption else find_key(found)
            found, keys = own or (found, security)
            arguments = keys.get_connection_args(role)
            if found.startswith("tls://") and not arguments["ssl_context"]:
                raise ValueError(_NO_KEY)
            asyncio.run(_greet(found, arguments, max(_RETRY_SECONDS, deadline - time.monotonic())))
            return found, keys
        except OSError as error:
            if isinstance(error, FatalCommClosedError | ssl.SSLError):
                raise ClusterError(f"TLS with the scheduler at {address} failed: {error}") from None
            problem = f"no scheduler answers at {address}: {error}"
            if isinstance(error, CommClosedError) and not found.startswith("tls://"):
                problem = f"the scheduler at {address} hangs up; if it uses TLS, {_NO_KEY}"
                deadline = min(deadline, time.monotonic() + _HANG_UP_SECONDS)
            if time.monotonic() > deadline:
                raise ClusterError(problem) from None
        except (ValueError, TypeError, RuntimeError) as error:
            raise ClusterError(f"no scheduler can be reached at {address}: {error}") from None
        time.sleep(_RETRY_SECONDS)


def _address_in(file: Path) -> str:
    with suppress(ValueError, TypeError, KeyError):
        return str(json.loads(file.read_bytes())["address"])
    raise OSError("it is not a scheduler's file, or not yet whole")


async def _greet(address: str, arguments: dict[str, Any], seconds: float) -> None:
    from distributed.comm import connect

    comm = await connect(address, min(seconds, 5), **arguments)
    await comm.close()
