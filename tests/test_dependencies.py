"""pyproject.toml against what the source imports."""

import ast
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [line for name, lines in PROJECT["optional-dependencies"].items() if name != "dev" for line in lines]
DECLARED = {each.name: each.specifier for each in map(Requirement, PROJECT["dependencies"] + EXTRAS)}
PACKAGE_OF = {"yaml": "pyyaml", "flash_attn_interface": "flash-attn"}


def test_every_imported_library_is_declared_with_a_lower_bound():
    nodes = [node for path in (ROOT / "inflight").rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    libraries = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"inflight"}
    bounded = {name for name, specifier in DECLARED.items() if any(each.operator == ">=" for each in specifier)}
    assert {PACKAGE_OF.get(name, name.replace("_", "-")) for name in libraries} - bounded == set()


def test_the_pinned_releases_are_within_the_bounds():
    pins = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line)
    assert [name for name in DECLARED if name in pins and pins[name] not in DECLARED[name]] == []


def test_releases_that_are_known_to_crash_are_ruled_out():
    crashing = {"pydantic": "2.11", "llguidance": "1.0", "httptools": "0.6.1", "numba": "0.61"}
    assert [name for name, release in crashing.items() if release in DECLARED[name]] == []
