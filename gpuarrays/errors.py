"""The exceptions and warnings of gpuarrays.

Every exception derives from `GPUArraysError`, and also from the built-in exception that fits it.
A missing file can therefore be caught as `MissingFileError` or as `FileNotFoundError`. Every
warning derives from `GPUArraysWarning`, so one filter covers them all.

Examples
--------
>>> try:
...     ga.open("missing.svs")
... except ga.errors.MissingFileError as error:
...     print(isinstance(error, FileNotFoundError))
True
"""

__all__ = [
    "ArgumentError",
    "ClusterError",
    "ClusterWarning",
    "CorruptTileError",
    "CorruptTileWarning",
    "DestinationExistsError",
    "DeviceError",
    "DeviceMemoryError",
    "FallbackError",
    "FallbackWarning",
    "FileChangedError",
    "FormatError",
    "GPUArraysError",
    "GPUArraysWarning",
    "HandleError",
    "InvalidBufferError",
    "KernelError",
    "MissingFileError",
    "MissingLibraryError",
    "ModelError",
    "OpenError",
    "OpenPermissionError",
    "ResumeError",
    "StorageError",
    "StoragePermissionError",
    "TransportError",
    "TruncatedFileWarning",
]


class GPUArraysError(Exception):
    """The base of every error that gpuarrays raises on purpose."""


class ArgumentError(GPUArraysError, ValueError):
    """An argument or a setting has a value that cannot be used."""


class OpenError(GPUArraysError, OSError, ValueError):
    """A file could not be opened. It is a `ValueError` too, which is what cuCIM raises."""

    @staticmethod
    def wrap(error: OSError) -> "OpenError":
        """Convert an error of the operating system, so that it is still caught as it was before.

        Parameters
        ----------
        error
            The built-in error, whose number, message and file name are kept.
        """
        kinds = {FileNotFoundError: MissingFileError, PermissionError: OpenPermissionError}
        return kinds.get(type(error), OpenError)(error.errno, error.strerror, error.filename)


class MissingFileError(OpenError, FileNotFoundError):
    """The file does not exist."""


class OpenPermissionError(OpenError, PermissionError):
    """The file may not be opened."""


class FormatError(GPUArraysError, ValueError):
    """A file is not an image that gpuarrays reads, or its structure is damaged."""


class CorruptTileError(FormatError):
    """A tile cannot be decoded. The message names the file, the level and the tile."""


class FileChangedError(GPUArraysError, OSError):
    """A slide's file was replaced or modified after it was opened."""


class DestinationExistsError(GPUArraysError, FileExistsError):
    """Writing would destroy something that is already there."""


class ResumeError(DestinationExistsError):
    """The destination has an unfinished conversion of another source, or with other options."""


class StorageError(GPUArraysError, OSError):
    """A destination cannot be written, or a remote store cannot be reached."""


class StoragePermissionError(StorageError, PermissionError):
    """The storage refused access to a file or a folder."""


class HandleError(GPUArraysError, OSError, ValueError):
    """A file handle is closed, or was not opened for this operation."""


class InvalidBufferError(GPUArraysError, ValueError, RuntimeError):
    """A buffer cannot take part in a transfer. It is a `RuntimeError` too, as in cuCIM."""


class DeviceError(GPUArraysError, RuntimeError):
    """A GPU was asked for, and this process cannot use one."""


class DeviceMemoryError(MemoryError, GPUArraysError):  # The other order does not unpickle.
    """A block or a task cannot fit the GPU. The message gives the sizes and the setting."""


class TransportError(GPUArraysError, RuntimeError):
    """GPUDirect Storage was asked for, and it is off for this file."""


class FallbackError(GPUArraysError, RuntimeError):
    """A slower route was needed, and a ``gpuarrays.fallback`` setting forbids it."""


class ClusterError(GPUArraysError, RuntimeError):
    """A cluster did not start, cannot be reached, or has gone."""


class KernelError(GPUArraysError, RuntimeError):
    """A user's kernel does not build or launch. The message holds the compiler's log."""


class ModelError(GPUArraysError, RuntimeError):
    """ONNX Runtime cannot load or run a model."""


class MissingLibraryError(GPUArraysError, ModuleNotFoundError):
    """A library is not installed, or lacks a part that is needed. The message says what to do."""


class GPUArraysWarning(UserWarning):
    """The base of every warning that gpuarrays issues."""


class ClusterWarning(GPUArraysWarning):
    """A worker is restarting after a CUDA error, or no worker can be asked about its GPU."""


class CorruptTileWarning(GPUArraysWarning):
    """A tile could not be decoded and was filled with background, as ``on_error="fill"`` asks."""


class FallbackWarning(GPUArraysWarning):
    """A slower route was taken, and a ``gpuarrays.fallback`` setting asks to hear of it."""


class TruncatedFileWarning(GPUArraysWarning):
    """A slide was opened without levels or pages that it has lost, or may have lost."""
