"""A user's own model or method, named as `file.py:name`."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ensbench.errors import EnsbenchError, choose, reading
from ensbench.hashing import digest


@dataclass(frozen=True)
class Plugin:
    value: Any
    name: str
    path: Path
    source_digest: str  # of the file, and of the modules beside it that it imports


def is_plugin(spec: str) -> bool:
    return spec.rpartition(":")[0].endswith(".py") or spec.endswith(".py")


def load_plugin(spec: str) -> Plugin:
    if spec.endswith(".py"):
        raise EnsbenchError(f"{spec}: say what to take from the file, as {spec}:NAME")
    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser().resolve()
    with reading(file, "Python"):
        module_spec = importlib.util.spec_from_file_location(f"ensbench_plugin_{digest(str(path))}", path)
        assert module_spec is not None
        module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
        source = path.read_bytes()
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        # Compiled here, because a cached .pyc misses an edit of the same length made within a second.
        exec(compile(source, path, "exec"), vars(module))
        if not hasattr(module, name):
            name = choose(name, [key for key, value in vars(module).items() if callable(value)], "name")
    return Plugin(getattr(module, name), name, path, digest(_code(path, path.parent, set())))


def _code(path: Path, root: Path, seen: set[Path]) -> list[str]:
    """The file's code without its comments and layout, then that of each module under `root` that it imports."""
    seen.add(path)
    with reading(path, "Python"):
        tree = ast.parse(path.read_bytes())
    code = [ast.unparse(tree)]
    for node in ast.walk(tree):
        for file in _imported_files(node, path, root) if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if file not in seen and file.is_file():
                code += _code(file, root, seen)
    return code


def _imported_files(node: ast.Import | ast.ImportFrom, importer: Path, root: Path) -> Iterator[Path]:
    """Where the modules that a statement names, and their packages, would lie."""
    for alias in node.names:
        folder, dotted = root, alias.name
        if isinstance(node, ast.ImportFrom):
            folder, dotted = importer.parents[node.level - 1] if node.level else root, f"{node.module or ''}.{dotted}"
        for part in filter(None, dotted.split(".")) if not dotted.startswith("ensbench.") else ():
            yield from (folder / f"{part}.py", folder / part / "__init__.py")
            folder /= part
