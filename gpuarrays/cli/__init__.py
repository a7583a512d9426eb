"""The ``gpuarrays`` command.

Each command imports what it needs when it runs, so that ``--help`` and the others do not wait.
"""

import sys
from typing import Annotated

import typer

from gpuarrays import __version__
from gpuarrays.cli import convert, demo, doctor, info, worker
from gpuarrays.cli.arguments import with_flags
from gpuarrays.errors import GPUArraysError
from gpuarrays.slide.text import printable

app = typer.Typer(
    help="Huge microscopy slides as lazy dask pyramids, read and decoded on the GPU.",
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo.demo, info.info, convert.convert, doctor.doctor, worker.worker):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gpuarrays {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="gpuarrays")
    except (GPUArraysError, OSError) as error:
        sys.exit(f"gpuarrays: {printable(with_flags(str(error)))}")
