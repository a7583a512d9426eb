"""What the commands' arguments have in common."""

from typing import Annotated, Any

import typer

_FLAGS = {
    "overwrite=True": "--overwrite",
    "labels={}": "--no-labels",
    "Open with on_error='fill'": "Pass --on-error fill",
    "Open it with trusted=True": "Pass --trusted",
    "trusted=True": "--trusted",
}

Trusted = Annotated[
    bool,
    typer.Option(
        "--trusted",
        help="Let nvCOMP decode unchecked data, and headers name files outside their folder.",
    ),
]


def option(text: str, **settings: Any) -> Any:
    return typer.Option(help=text, **settings)


def with_flags(message: str) -> str:
    """A message of the library's, with flags where it names arguments."""
    for argument, flag in _FLAGS.items():
        message = message.replace(argument, flag)
    return message
