"""The ``gpuarrays`` command."""

import sys

import typer

from gpuarrays.cli import convert, demo, doctor, info, worker
from gpuarrays.cli.arguments import with_flags
from gpuarrays.cli.output import printable
from gpuarrays.errors import GPUArraysError

app = typer.Typer(
    help="Huge microscopy slides as lazy dask pyramids, read and decoded on the GPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo.demo, info.info, convert.convert, doctor.doctor, worker.worker):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="gpuarrays")
    except (GPUArraysError, OSError) as error:
        sys.exit(f"gpuarrays: {printable(with_flags(str(error)))}")
