"""Measures gpuarrays, checks its results, and keeps docs/performance.md up to date."""

import argparse
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from benchmarks import report
from benchmarks.harness import machine, tables
from benchmarks.harness.records import Record, Run
from benchmarks.suites import (
    analysis,
    cells,
    cluster,
    compare,
    convert,
    encode,
    encodings,
    nuclei,
    operations,
    patches,
    readers,
    security,
    soak,
    stages,
    volume,
    write,
)

SUITES = {
    "compare": compare,
    "stages": stages,
    "patches": patches,
    "readers": readers,
    "encodings": encodings,
    "volume": volume,
    "analysis": analysis,
    "nuclei": nuclei,
    "operations": operations,
    "cells": cells,
    "write": write,
    "encode": encode,
    "convert": convert,
    "cluster": cluster,
    "security": security,
    "soak": soak,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    subcommands = parser.add_subparsers(dest="subcommand", metavar="SUBCOMMAND", required=True)
    for name, module in (SUITES | {"report": report}).items():
        own = subcommands.add_parser(name, help=module.__doc__, description=module.__doc__)
        if name in SUITES:
            _add_common_arguments(own, name)
        module.add_arguments(own)
    options = parser.parse_args(arguments)
    if options.subcommand == "report":
        report.run(options)
        return 0
    return _measure(options, _command_line(subcommands.choices[options.subcommand], options))


def _add_common_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    add, saved = parser.add_argument, Path("build", "benchmarks", f"{name}.json")
    add("--json", type=Path, default=saved, metavar="FILE", help="by default, %(default)s")
    add("--commit", help="the commit to record, where git cannot tell it")
    add("--scratch", type=Path, metavar="FOLDER", help="where to make the temporary folder")


def _command_line(parser: argparse.ArgumentParser, options: argparse.Namespace) -> str:
    """The options that differ from their defaults. Of a path, only a file's name is kept."""
    words = ["python", "-m", "benchmarks", options.subcommand]
    for name, value in vars(options).items():
        if name in ("subcommand", "json", "commit") or value == parser.get_default(name):
            continue
        if isinstance(value, Path):
            value = value.name if value.is_file() else "FOLDER"
        if name == "source":
            words.insert(4, value)
        else:
            values = [] if value is True else value if isinstance(value, list) else [value]
            words += [f"--{name.replace('_', '-')}", *map(str, values)]
    return shlex.join(words)


def _measure(options: argparse.Namespace, command: str) -> int:
    """The record is saved after each figure, so a run that is cut short keeps what it had."""
    start, record = time.perf_counter(), Record(options.subcommand)
    run = Run(command, options.commit or machine.commit(), machine.hardware(), machine.versions())
    options.json.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=options.scratch) as scratch,
        closing(SUITES[options.subcommand].run(options, Path(scratch))) as figures,
    ):
        for figure in figures:
            text = tables.line(record.add(figure, run))
            print(f"[{time.perf_counter() - start:4.0f} s] {text}", flush=True)
            record.save(options.json)
    for group in record.tables().values():
        print(f"\n{tables.table(group)}")
    failed = any(figure.failed for figure in record.figures)
    verdict = "A check FAILED" if failed else "No check failed"
    print(f"\n{verdict}. The figures are in {options.json}.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
