"""All that a compiler needs to know of a kernel."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from gpuarrays._util.faults import raise_alone
from gpuarrays.errors import ArgumentError, KernelError
from gpuarrays.kernels.parameters import Parameter
from gpuarrays.kernels.source import with_line_numbers

_NAME = re.compile(r"[A-Za-z_][\w:]*(<[\w:<>,* -]+>)?", re.ASCII)


@dataclass(frozen=True)
class Program:
    """Equal programs share one build in a process, however often they were unpickled."""

    text: str
    name: str
    parameters: tuple[tuple[str, Parameter], ...]
    options: tuple[str, ...]

    @classmethod
    def checked(
        cls, text: str, name: Any, parameters: Mapping[str, Parameter], options: Any
    ) -> Self:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise ArgumentError(f"name must be that of a kernel function, not {name!r}")
        if not (isinstance(options, list | tuple) and all(isinstance(o, str) for o in options)):
            raise ArgumentError(f"options must be a list of strings, not {options!r}")
        return cls(text, name, tuple(parameters.items()), tuple(options))

    def does_not_build(self, device: str, log: object) -> KernelError:
        text = with_line_numbers(str(log).strip(), self.text)
        return KernelError(f"{self.name} does not build for {device}:\n{text}")

    def failed(self, device: str, reason: object) -> KernelError:
        return KernelError(f"{self.name} failed on {device}: {reason}")


@contextmanager
def reported(
    report: Callable[[str, object], KernelError], device: str, *kinds: type[Exception]
) -> Iterator[None]:
    """Replace a driver's error."""
    try:
        yield
    except kinds as cause:
        raise_alone(report(device, cause))
