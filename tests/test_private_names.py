"""An underscore marks what its own package alone uses. import-linter sees modules, and this sees the names in them."""

import ast
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def package(module):
    """gpt2lab.ops.matmul.wgmma belongs to gpt2lab.ops."""
    return ".".join(module.split(".")[:2])


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def private_names_reached(module, text):
    tree = ast.parse(text)
    foreign, reached = set(), []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("gpt2lab"):
            imported = {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            imported = {alias.asname or alias.name: alias.name for alias in node.names if "gpt2lab." in alias.name}
        else:
            continue
        for local, path in imported.items():
            if package(path) != package(module):
                foreign.add(local)
                reached += [path] * any(map(is_private, path.split(".")))
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and is_private(node.attr)]
    return reached + [ast.unparse(node) for node in attributes if ast.unparse(node.value) in foreign]


def test_a_private_name_is_seen_in_an_import_and_in_an_attribute():
    text = "from gpt2lab.ops.op import _x\nfrom gpt2lab.ops import call\nfrom gpt2lab.model.plan import _y\ncall._z"
    assert private_names_reached("gpt2lab.model.forward", text) == ["gpt2lab.ops.op._x", "call._z"]


def test_no_package_or_script_reaches_into_the_private_names_of_a_package():
    paths = [*(ROOT / "gpt2lab").rglob("*.py"), *(ROOT / "scripts").glob("*.py")]
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text("utf-8") for path in paths}
    assert len(modules) > 100
    assert [(module, name) for module, text in modules.items() for name in private_names_reached(module, text)] == []
