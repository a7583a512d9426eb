"""Where a file's blocks will be read."""

from typing import Literal

from gpuarrays.errors import TransportError
from gpuarrays.model import Device, FileKey, Transport
from gpuarrays.runtime.gpus import why_no_gpu
from gpuarrays.storage import gds
from gpuarrays.workers.survey import current_client, survey
from gpuarrays.workers.target import settle


def settle_for(
    file: FileKey, device: Literal["auto", "cuda", "cpu"], transport: Transport
) -> tuple[Device, bool]:
    """The device, and whether it is a cluster's. A transport that cannot work is refused."""
    settled = settle(device)
    clustered = (client := current_client()) is not None
    if clustered and device == "cpu" and file.url:
        survey(client, wait=False)  # It hands the workers the settings for requests.
    # For a cluster, or with "cuda" and no GPU here, only the workers can tell.
    if transport == "gds" and (settled == "cpu" or not (clustered or why_no_gpu())):
        reason = "device is 'cpu'" if device == "cpu" or clustered else gds.why_off_on_host()
        if reason:
            raise TransportError(f"GPUDirect Storage is off for {file.path}: {reason}")
    return settled, clustered
