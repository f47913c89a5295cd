"""Imports point down. The source is read, not run, so that imports inside functions count too."""

import ast
import functools
import graphlib
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# What each part of the package may import from, besides whatever those parts may.
BELOW = {
    "cli": ["api", "check", "plot"],
    "api": ["training", "evaluate"],
    "check": ["training"],
    "evaluate": ["bptt", "generate", "figures"],
    "plot": ["figures", "config"],
    "training": ["bptt", "generate"],
    "bptt": ["model", "data"],
    "generate": ["weights"],
    "weights": ["model", "data"],  # An export includes the tokenizer and the chat template.
    "model": ["ops"],
    "data": ["tokenizer", "config"],
    "tokenizer": ["native_build", "network"],
    "network": ["errors"],
    "ops": ["native_build"],
    "native_build": ["files", "console"],
    "config": ["console", "files"],
    "figures": ["files", "console"],
    "files": ["errors"],
    "errors": [],
    "console": [],
}
TORCH = {"torch", "lightning", "deepspeed", "transformers"}
# Each is imported inside the function that can do without it, or that the user asked for by name.
OPTIONAL_IN_OPS = {"bitsandbytes", "cuda", "filelock", "fla", "ninja"}


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


FILES = {module_name(file): file for file in sorted((ROOT / "infctx").rglob("*.py"))}
MODULES = [name for name in FILES if name not in ("infctx", "infctx.__main__")]  # These two only hand on.


def part_of(module):
    return module.split(".")[1]


def imports_in(node, package, at_import=False):
    """With `at_import`, only those that importing the file runs."""
    is_for_mypy = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    if at_import and (isinstance(node, ast.FunctionDef) or is_for_mypy):
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        start = package.rsplit(".", node.level - 1)[0] if node.level else None
        source = ".".join(filter(None, (start, node.module)))
        yield from (name if (name := f"{source}.{alias.name}") in FILES else source for alias in node.names)
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from imports_in(child, package, at_import)


@functools.cache
def parsed(module):
    return ast.parse(FILES[module].read_bytes())


@functools.cache
def imports(module, at_import=False):
    return set(imports_in(parsed(module), module_name(FILES[module].parent), at_import))


def libraries_behind(modules, at_import=False):
    """Each library that the modules lead to, with one way there."""
    ways, queue = {module: module for module in modules}, list(modules)
    for module in queue:
        for imported in sorted(imports(module, at_import) | {module.rpartition(".")[0]} - {"infctx", ""}):
            name = imported if imported in FILES else imported.partition(".")[0]
            if name not in ways:
                ways[name] = f"{ways[module]} -> {name}"
                queue += [name] * (name in FILES)
    return {name: way for name, way in ways.items() if name not in FILES and name not in sys.stdlib_module_names}


def modules_of(*parts):
    modules = [module for module in MODULES if part_of(module) in parts]
    assert modules
    return modules


def parts_below(part):
    return {part}.union(*map(parts_below, BELOW[part]))


def test_every_kind_of_import_is_seen():
    tree = ast.parse(
        "import a.b\nfrom infctx.ops import wkv\nfrom ..errors import UserError\nif TYPE_CHECKING:\n import c\n"
        "class A:\n def f():\n  try:\n   from . import stats\n  except E:\n   import d"
    )
    early = {"a.b", "infctx.ops.wkv", "infctx.errors"}
    assert set(imports_in(tree, "infctx.data", at_import=True)) == early
    assert set(imports_in(tree, "infctx.data")) == early | {"c", "d", "infctx.data.stats"}


def test_imports_point_down():
    graphlib.TopologicalSorter(BELOW).prepare()
    assert {module.rpartition(".")[0] for module in MODULES} <= FILES.keys(), "A directory lacks its __init__.py."
    assert set(map(part_of, MODULES)) == BELOW.keys(), "Give each part of the package its place in BELOW."
    upward = [
        f"{module} imports {imported}"
        for module in modules_of(*BELOW.keys() - {"cli"})
        for imported in sorted(imports(module) & FILES.keys())
        if imported not in MODULES or part_of(imported) not in parts_below(part_of(module))
    ]
    assert upward == []


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions and those for type checking count too."""
    graph = {module: imports(module) & set(MODULES) - {module} for module in MODULES}
    graphlib.TopologicalSorter(graph).prepare()


def test_ops_and_model_need_only_torch():
    modules = modules_of("ops", "model")
    for at_import, allowed in ((True, {"torch"}), (False, {"torch", *OPTIONAL_IN_OPS})):
        assert [way for name, way in libraries_behind(modules, at_import).items() if name not in allowed] == []


@pytest.mark.parametrize("part", ["data", "config", "tokenizer", "figures", "plot"])
def test_a_part_that_needs_no_torch_never_leads_to_it(part):
    assert [way for name, way in libraries_behind(modules_of(part)).items() if name in TORCH] == []


def test_the_step_and_the_use_of_a_model_need_no_lightning():
    modules = modules_of("bptt", "weights", "generate", "evaluate")
    assert libraries_behind(modules).get("lightning") is None


def test_loading_a_model_needs_nothing_of_the_data_or_the_configs():
    allowed = {"torch", "safetensors"}
    assert [way for name, way in libraries_behind(["infctx.weights.load"], True).items() if name not in allowed] == []


def test_a_command_can_show_its_help_before_torch_is_imported():
    from infctx.cli import _COMMANDS

    modules = ["infctx", "infctx.cli.launchers", *(f"infctx.cli.{module}" for module, _ in _COMMANDS.values())]
    assert [way for name, way in libraries_behind(modules, at_import=True).items() if name in TORCH] == []
