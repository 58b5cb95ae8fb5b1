"""PyTorch's private names are used in one package only, which says clearly when a version lacks one."""

import ast
import os
import pathlib
import re
import subprocess
import sys

import pytest

PYTHON = pathlib.Path(__file__).parents[2] / "python"
# Private names of Python itself, and of transformers.
NOT_PYTORCH = {
    *("_getframe", "_replace", "_asdict", "_fields", "_data", "_lru_cache_wrapper", "_CFuncPtr", "_is_owned"),
    *("_at_fork_reinit", "_attn_implementation", "_can_compile_fullgraph"),
}


def is_private(name):
    return re.fullmatch(r"_[a-zA-Z]\w*", name) is not None


def private_names(tree, own):
    """Operators such as `aten._to_copy` are the dispatcher's, and are not private to Python."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not ast.unparse(node.value).endswith(("aten", "fusee")):
            yield from [node.attr] if is_private(node.attr) and node.attr not in own else []
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for path in (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names):
                yield from [path] if re.match(r"torch\b.*\._[a-zA-Z]|unittest", path) else []
        elif isinstance(node, ast.Constant) and re.fullmatch(r"torch[\w.]*\._[a-zA-Z][\w.]*", str(node.value)):
            yield node.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            name = str(getattr(node.args[1], "value", ""))
            yield from [name] if is_private(name) and name not in own else []


def test_no_private_name_is_used_outside_the_seam():
    paths = [path for path in (PYTHON / "fusee").rglob("*.py") if path.parent.name != "internals"]
    trees = {path: ast.parse(path.read_text()) for path in paths}
    own = set(NOT_PYTORCH)
    for node in (node for tree in trees.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            own.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            own.add(node.attr)
    found = [(path.name, name) for path, tree in trees.items() for name in private_names(tree, own)]
    for path in (PYTHON / "bindings").glob("*.cpp"):
        found += [
            (path.name, x) for x in re.findall(r'(?<!"aten"\)\.)(?:attr|interned)\("(_[a-zA-Z]\w*)"', path.read_text())
        ]
    assert found == []


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        ("del torch._C._storage_id", "_storage_id"),
        ("torch.__version__ = '2.9.1'", "2.9.1 is not supported, as it is too"),
    ],
)
def test_an_unsupported_pytorch_is_named(spoil, reason):
    code = f"import torch, fusee\n{spoil}\nfusee.compile(torch.relu)"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert error.startswith("ImportError: fusee: PyTorch") and reason in error and "Install a version" in error


@pytest.mark.slow
def test_a_warm_start_imports_no_tracing_code(tmp_path):
    script = tmp_path / "start.py"
    script.write_text(
        "import sys, torch, fusee\n"
        "with torch.no_grad(): fusee.compile(torch.nn.Linear(4, 4))(torch.ones(3, 4))\n"
        "print(sorted({'sympy', 'torch._dynamo', 'fusee._record.recorder'} & set(sys.modules)))"
    )
    environment = os.environ | {"FUSEE_CACHE_DIR": str(tmp_path / "cache"), "FUSEE_CACHE_BYTES": "100000000"}
    _, warm = (subprocess.check_output([sys.executable, script], env=environment, text=True) for _ in range(2))
    assert warm.strip() == "[]"
