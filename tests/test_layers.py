"""The package's structure, as docs/architecture.md states it."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "jaxreg"
LAYERS = [
    "backend errors progress runtime closures alignment models",
    "snapshots",
    "tracing linalg",
    "jaxprs",
    "smoothing",
    "rows penalties",
    "design constraints",
    "losses",
    "objectives",
    "solvers convexity features",
    "inputs",
    "inference",
    "saving",
    "fitting",
    "selection",
    "sklearn plots",
    "__init__",
]
SOLVER_LAYERS = [
    "plan loops",
    "base",
    "drivers history start balancing",
    "newton_step",
    "smoothing recording",
    "continuation",
    "certify",
    "nonlinear least_squares preconditioning working_set nuisance least_norm",
    "newton path",
    "quantile multipliers first_order refinement",
    "pipeline training",
    "traced absorbed",
    "__init__",
]


def imports(node, deferred=False):
    """Each name that a module imports, and whether that waits for a call."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from ((prefix + alias.name, deferred) for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child, deferred or isinstance(node, ast.FunctionDef))


def imported_parts(path, package):
    """The parts of a package that a module uses, but for the figures that a `plot` method loads."""
    for name, deferred in imports(ast.parse(path.read_text(encoding="utf-8"))):
        assert not name.startswith("jax._src"), path
        if name.startswith(f"{package}.") and not (deferred and name.startswith("jaxreg.plots")):
            yield name.removeprefix(f"{package}.").split(".")[0]


@pytest.mark.parametrize(("package", "layers"), [("jaxreg", LAYERS), ("jaxreg.solvers", SOLVER_LAYERS)])
def test_imports_point_down_the_layers(package, layers):
    folder = PACKAGE.parent.joinpath(*package.split("."))
    levels = {name: level for level, names in enumerate(layers) for name in names.split()}
    upward = [
        f"{path.relative_to(folder)} imports {part}"
        for path in folder.rglob("*.py")
        for own in [path.relative_to(folder).parts[0].removesuffix(".py")]
        for part in imported_parts(path, package)
        if part != own and levels.get(part, len(layers)) >= levels[own]
    ]
    assert upward == []


def test_only_penalties_read_their_strengths():
    readers = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        if path.parent.name != "penalties"
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute)
        and node.attr in ("l1", "l2")
        and ast.unparse(node.value) != "penalties"
    ]
    assert readers == []


def test_a_plain_fit_loads_no_slow_library():
    slow = {"formulaic", "matplotlib", "narwhals", "optax", "pandas", "scipy.stats", "sklearn", "tqdm"}
    code = "import sys, jaxreg; jaxreg.fit([1, 2, 3], [2, 4, 7]); print(*sys.modules)"
    run = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True, cwd=PACKAGE.parent
    )
    assert slow & set(run.stdout.split()) == set()
