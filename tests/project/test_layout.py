"""Rules for imports that the layers, which `lint-imports` checks, do not cover."""

import re
from graphlib import TopologicalSorter

import grimp

from tests.support import ROOT

# It searches the text, since a script that a test runs is a string.
IMPORT = re.compile(r"\b(?:from|import) (?:tests\b|conftest\b|test_|\.)(?:[^\n(]*\([^)]*\)|.*)")
TEST_MODULE = re.compile(r"\b(?:test_\w+|conftest)\b")


def test_nothing_imports_a_test_file():
    """What several tests need belongs in tests/support."""
    found = [
        f"{path.relative_to(ROOT)}: {statement}"
        for path in sorted((ROOT / "tests").rglob("*.py"))
        for statement in IMPORT.findall(path.read_text())
        if TEST_MODULE.search(statement)
    ]
    assert found == []


def test_the_package_has_no_import_cycle():
    """Imports within functions count, and so do those for type checkers."""
    graph = grimp.build_graph("gpuarrays", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # Its CycleError names the modules.
    assert order.index("gpuarrays.errors") < order.index("gpuarrays.slide")
