"""Every package that Prime imports is declared, and CI installs a pinned version of it."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def test_every_dependency_has_a_pin_within_its_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pairs = (line.split("==") for line in lines if "==" in line)
    pins = {canonicalize_name(name): version for name, version in pairs}

    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for needed in map(Requirement, group):
            if needed.name != project["name"]:
                assert pins[canonicalize_name(needed.name)] in needed.specifier, needed


def test_every_imported_package_is_a_dependency():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = config["project"]["optional-dependencies"]
    groups = [config["project"]["dependencies"], *(extras[x] for x in extras if x != "dev")]
    declared = {canonicalize_name(Requirement(each).name) for group in groups for each in group}
    declared.add("matplotlib")  # A kernel imports it only once a cell has.
    imported = set()
    for package in config["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        for file in (ROOT / package).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Import):
                    imported |= {alias.name.partition(".")[0] for alias in node.names}
                elif isinstance(node, ast.ImportFrom):
                    imported.add(node.module.partition(".")[0])

    installed = packages_distributions()
    foreign = {x for x in imported - sys.stdlib_module_names if not x.startswith("prime")}
    undeclared = [
        module
        for module in foreign & installed.keys()
        if declared.isdisjoint(map(canonicalize_name, installed[module]))
    ]
    assert "click" in foreign and undeclared == []
