"""What mkdocs.yml adds to MkDocs: two pages from outside docs/, and docstrings made at run time."""

import inspect
import pkgutil
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
SHARED = ("shared_parameters", "_documented")
"""The decorator that adds a Parameters section, and the name that modules give to its result."""


def on_files(files: Files, config: MkDocsConfig) -> None:
    """The README is the first page. Its links, and the changelog's, start from the root."""
    for name, page in {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md"}.items():
        text = (ROOT / name).read_text().replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))


class Docstrings(griffe.Extension):
    """The source is only parsed, so that the manual builds without CuPy, PyTorch or DALI."""

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        # Most annotations are `Any` or a private alias, and the descriptions say more.
        func.returns = None
        for parameter in func.parameters:
            parameter.annotation = None
        if func.docstring and any(str(each.value).startswith(SHARED) for each in func.decorators):
            func.docstring.value = inspect.getdoc(pkgutil.resolve_name(func.path))

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        """A method that overrides another inherits its docstring, as it does in `help`."""
        for base in cls.mro():
            for name, member in cls.members.items():
                if not member.is_alias and not member.docstring and name in base.members:
                    member.docstring = base.members[name].docstring
