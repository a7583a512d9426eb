"""From regions of a level to pixels: a pure plan, then its execution."""

from gpuarrays.reader.execute import Options, read, working_bytes
from gpuarrays.reader.layouts import layout_of
from gpuarrays.reader.route import describe_route

__all__ = ["Options", "describe_route", "layout_of", "read", "working_bytes"]
