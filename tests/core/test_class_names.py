"""A name means one class, wherever in the package a reader meets it."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

import openagents


@pytest.mark.real
def test_no_two_classes_share_a_name():
    package = Path(openagents.__file__).parent
    places = defaultdict(list)
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(f"{path.relative_to(package)}:{node.lineno}")
    assert {name: found for name, found in places.items() if len(found) > 1} == {}
