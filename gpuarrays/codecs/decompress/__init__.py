"""Lossless streams to plain bytes: one at a time on the host, and in batches on the device."""

from gpuarrays.codecs.decompress.device import batch, why_not_on_device
from gpuarrays.codecs.decompress.host import SLACK, one

__all__ = ["SLACK", "batch", "one", "why_not_on_device"]
