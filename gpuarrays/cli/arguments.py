"""What the commands' arguments have in common."""

import re
from typing import Annotated, Any

import typer

_FLAGS = {
    "overwrite=True": "--overwrite",
    "properties=True": "--properties",
    "associated=True": "--associated",
    "with axes=": "with --axes",
    "channel_names has": "--channel-names has",
    "labels={}": "--no-labels",
    "Open with on_error='fill'": "Pass --on-error fill",
    "Open it with trusted=True": "Pass --trusted",
}

Trusted = Annotated[
    bool, typer.Option("--trusted", help="Let a header name files outside its folder.")
]


def option(text: str, **settings: Any) -> Any:
    return typer.Option(help=text, **settings)


def as_series(text: str | None) -> int | str | None:
    return int(text) if text is not None and re.fullmatch("-?[0-9]+", text) else text


def with_flags(message: str) -> str:
    """A message of the library's, with flags where it names arguments."""
    for argument, flag in _FLAGS.items():
        message = message.replace(argument, flag)
    return message
