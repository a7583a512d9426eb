from typing import Any

import typer


def option(text: str, **settings: Any) -> Any:
    return typer.Option(help=text, **settings)
