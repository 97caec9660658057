"""The package's structure, as docs/architecture.md states it."""

import ast
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "jaxreg"
LAYERS = [
    "backend errors progress runtime closures alignment",
    "snapshots",
    "tracing linalg",
    "jaxprs",
    "rows penalties",
    "design",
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
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names.split()}


def imports(node, deferred=False):
    """Each name that a module imports, and whether that waits for a call."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from ((prefix + alias.name, deferred) for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child, deferred or isinstance(node, ast.FunctionDef))


def imported_parts(path):
    """The parts of the package that a module uses, but for the figures that a `plot` method loads."""
    for name, deferred in imports(ast.parse(path.read_text(encoding="utf-8"))):
        assert not name.startswith("jax._src"), path
        if name.startswith("jaxreg.") and not (deferred and name.startswith("jaxreg.plots")):
            yield name.split(".")[1]


def test_imports_point_down_the_layers():
    upward = [
        f"{path.relative_to(PACKAGE)} imports {part}"
        for path in PACKAGE.rglob("*.py")
        for own in [path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
        for part in imported_parts(path)
        if part != own and LEVELS[part] >= LEVELS[own]
    ]
    assert upward == []


def test_a_plain_fit_loads_no_slow_library():
    slow = {"formulaic", "matplotlib", "narwhals", "optax", "pandas", "scipy.stats", "sklearn", "tqdm"}
    code = "import sys, jaxreg; jaxreg.fit([1, 2, 3], [2, 4, 7]); print(*sys.modules)"
    run = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True, cwd=PACKAGE.parent
    )
    assert slow & set(run.stdout.split()) == set()
