import ast
from pathlib import Path

import pytest

import offrl

ROOT = Path(__file__).parents[2]
FOLDERS = ["data", "nets", "envs", "algos", "runtime", "api", "experiments"]


def imported_folders(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, inner, *_ in (f"{prefix}{alias.name}.".split(".") for alias in node.names):
                if package == "offrl":
                    yield inner if inner in FOLDERS else "api"


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_folders_above_it(folder):
    allowed = FOLDERS[: FOLDERS.index(folder) + 1]
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths
    assert not {(path.name, other) for path in paths for other in imported_folders(path) if other not in allowed}


def test_every_public_name_loads():
    assert [getattr(offrl, name).__name__ for name in dir(offrl)] == sorted(offrl._HOMES)
