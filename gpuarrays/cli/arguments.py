"""What the commands' arguments have in common."""

import re
from typing import Annotated, Any

import typer

_FLAGS = {
    "overwrite=True": "--overwrite",
    "properties=True": "--properties",
    "associated=True": "--associated",
    "format='0.6'": "--format 0.6",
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


def as_chunks(text: str) -> int | tuple[int, ...] | dict[str, int]:
    if re.fullmatch(r"[a-z]=\d+(,[a-z]=\d+)*", text := text.replace(" ", "")):
        return {part[0]: int(part[2:]) for part in text.split(",")}
    if not re.fullmatch(r"\d+(,\d+)*", text):
        raise typer.BadParameter("give 64, or 64,64,64, or z=16,y=256", param_hint="--chunks")
    return tuple(map(int, text.split(","))) if "," in text else int(text)


def with_flags(message: str) -> str:
    """A message of the library's, with flags where it names arguments."""
    for argument, flag in _FLAGS.items():
        message = message.replace(argument, flag)
    return message
