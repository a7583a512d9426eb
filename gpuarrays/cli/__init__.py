"""The ``gpuarrays`` command.

Each command imports what it needs when it runs, so that ``--help`` and the others do not wait.
"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from gpuarrays import __version__
from gpuarrays._util.printing import printable
from gpuarrays.cli import convert, doctor, info, worker
from gpuarrays.cli.arguments import with_flags
from gpuarrays.errors import GPUArraysError

app = typer.Typer(
    help="Huge microscopy slides as lazy dask pyramids, read and decoded on the GPU.",
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command("demo")
def _demo(
    file: Annotated[
        Path | None, typer.Argument(metavar="SLIDE", help="By default, a generated slide.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder for the results.")] = Path("gpuarrays-demo"),
) -> None:
    """Read a slide, smooth it, take an FFT and write OME-Zarr, on a local cluster.

    The Zarr is float32, and takes up to 16 bytes for each pixel of an RGB slide.
    """
    from gpuarrays.cli import demo

    demo.run(file, out)


for command in (info.info, convert.convert, doctor.doctor, worker.worker):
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
