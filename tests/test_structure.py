"""Rules that hold over the whole package. pyproject.toml has the direction of imports between its folders."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

SOURCES = sorted((Path(__file__).parents[1] / "inflight").rglob("*.py"))


def test_no_modules_import_each_other():
    """Imports inside functions count too. A cycle raises, and the error lists its modules."""
    graph = grimp.build_graph("inflight", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(SOURCES)


def test_no_two_classes_share_a_name():
    nodes = (node for path in SOURCES for node in ast.walk(ast.parse(path.read_bytes())))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
