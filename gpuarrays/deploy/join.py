"""Finding a scheduler that someone else started."""

import asyncio
import json
import ssl
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuarrays.errors import ArgumentError, ClusterError

_RETRY_SECONDS = 0.2


def find_scheduler(address: str, security: Any, role: str, seconds: float) -> str:
    """Wait for it to answer, and return its address. A name that ends in .json is its file.

    A job may start before its scheduler, when the file is absent, or left from the last job.
    """
    from distributed.comm.core import FatalCommClosedError

    deadline = time.monotonic() + seconds
    try:
        arguments = security.get_connection_args(role)
    except OSError as error:
        raise ArgumentError(f"the TLS files cannot be used: {error}") from None
    if security.require_encryption and "://" not in address and not address.endswith(".json"):
        address = f"tls://{address}"
    while True:
        try:
            found = _address_in(Path(address)) if address.endswith(".json") else address
            if found.startswith("tls://") and not arguments["ssl_context"]:
                raise ValueError("it needs a TLS certificate, its key, and their authority's file")
            asyncio.run(_greet(found, arguments, max(_RETRY_SECONDS, deadline - time.monotonic())))
            return found
        except OSError as error:
            if isinstance(error, FatalCommClosedError | ssl.SSLError):
                raise ClusterError(f"TLS with the scheduler at {address} failed: {error}") from None
            if time.monotonic() > deadline:
                raise ClusterError(f"no scheduler answers at {address}: {error}") from None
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
