"""Describes once the parameters that a family of functions shares."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def shared_parameters(*descriptions: str) -> Callable[[Function], Function]:
    """A decorator that gives a docstring its Parameters section, ahead of any examples.

    Each description holds numpydoc entries: a name on one line, and indented text below it. A
    function gets the entries for its own parameters, and a later entry replaces an earlier one.
    """
    entries: dict[str, list[str]] = {}
    for line in filter(None, "\n".join(descriptions).splitlines()):
        if not line.startswith(" "):
            entry = entries[line] = []
        entry.append(line)

    def document(function: Function) -> Function:
        if function.__doc__:  # python -OO drops docstrings.
            summary, *examples = inspect.cleandoc(function.__doc__).partition("\n\nExamples\n")
            names = inspect.signature(function).parameters
            lines = [line for name in names for line in entries[name]]
            section = "\n".join(["", "", "Parameters", "----------", *lines])
            function.__doc__ = "".join([summary, section, *examples])
        return function

    return document
