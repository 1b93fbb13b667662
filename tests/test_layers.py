"""Imports point down, and heavy libraries stay where they belong."""

import ast
import collections
import graphlib
import subprocess
import sys
from pathlib import Path

import vit_jax

PACKAGE = Path(vit_jax.__file__).parent
LAYERS = [
    *("main", "__main__", "testing", "notebooks", "cli", "doctor", "launch"),
    *("studies", "experiment", "configs", "settings", "fitting"),
    *("evaluation", "analysis", "inference", "features", "forward", "planning", "training", "runtime"),
    *("objectives", "weights", "data", "models", "components"),
    *("meter", "logs", "outputs", "lock", "cache", "uploads", "storage", "buckets", "faults"),
    *(
        "user_code",
        "migrations",
        "frequencies",
        "measures",
        "trees",
        "precision",
        "environment",
        "limits",
        "errors",
    ),
]


def running(node):
    """A module's nodes, without those that only a type checker reads."""
    yield node
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from running(child)


def imports(walk=ast.walk):
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in walk(ast.parse(path.read_text())) if layer != "__init__" else ():
            if isinstance(node, ast.Import):
                yield from ((path, layer, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from ((path, layer, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_point_down():
    upward = [
        f"{path} imports {name}"
        for path, layer, name in imports()
        if name.startswith("vit_jax.") and name.split(".")[1] in LAYERS[: LAYERS.index(layer)]
    ]
    assert upward == []


def test_no_modules_import_each_other():
    def name_of(path):
        return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")

    modules, graph = set(map(name_of, PACKAGE.rglob("*.py"))), collections.defaultdict(set)
    for path, _, name in imports(running):
        if (target := name if name in modules else name.rpartition(".")[0]) in modules:
            graph[name_of(path)].add(target)
    assert len(graph) > 150
    graphlib.TopologicalSorter(graph).prepare()  # Its error lists the cycle.


def test_libraries_stay_in_their_layers():
    homes = {"tensorflow": {"data", "doctor"}, "flax.linen": {"models", "objectives"}, "torch": set()}
    strays = [
        f"{path} imports {name}"
        for path, layer, name in imports()
        for library, layers in homes.items()
        if name.startswith(library) and layer not in layers
    ]
    assert strays == []
    assert {path.name for path, _, name in imports() if name.startswith("orbax")} == {"checkpoints.py"}


def loaded_by(program):
    code = f"{program}\nimport sys; print(*sys.modules)"
    return set(
        subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, check=True
        ).stdout.split()
    )


def test_help_imports_nothing_heavy():
    program = """
import contextlib
from vit_jax import cli
for command in [[], *([name] for name in cli.COMMANDS)]:
    with contextlib.suppress(SystemExit):
        cli.main([*command, "--help"])
"""
    loaded = loaded_by(program)
    assert "vit_jax.cli.train" in loaded and not loaded & {"jax", "tensorflow", "numpy", "torch"}


def test_the_step_and_prediction_need_no_tensorflow():
    program = """
import vit_jax.inference
from vit_jax import experiment, load_config
experiment.abstract_run(load_config("quickstart", {"model.depth": 1})).learner.step.lower()
"""
    assert not loaded_by(program) & {"tensorflow", "torch"}
