"""How to read, and what to do about damage."""

from dataclasses import dataclass
from typing import Literal

from gpuarrays.errors import CorruptTileError, CorruptTileWarning
from gpuarrays.model import FileKey, Level, Transport
from gpuarrays.workers.warn import warn


@dataclass(frozen=True)
class Options:
    transport: Transport = "auto"
    on_error: Literal["raise", "fill"] = "raise"
    trusted: bool = False
    all_cores: bool = False
    """Spread host decoding over all cores, as an eager read should. Under dask, blocks do that."""

    def report(self, file: FileKey, level: Level, part: str, reason: str) -> None:
        """Raise for a corrupt part of a level, or warn that the caller fills it."""
        message = f"{file.path}, {level.name}: {part} is corrupt: {reason}"
        if self.on_error == "raise":
            raise CorruptTileError(f"{message}. Open with on_error='fill' to read round it.")
        warn(CorruptTileWarning(f"{message}. It was filled with background."))
