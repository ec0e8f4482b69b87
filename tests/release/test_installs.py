"""ensbench as others install it, from the last commit: `make release`. It downloads packages, and so is not in CI."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

TYPED = "from ensbench import fit_temperature\nwords: str = fit_temperature([[0.0, 1.0]], [1])\n"
OUTSIDE = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "OMP_NUM_THREADS")}


def call(*command, check=True, **more):
    return subprocess.run(list(map(str, command)), check=check, env=OUTSIDE, text=True, stdout=subprocess.PIPE, **more)


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    call(sys.executable, "-m", "venv", folder)
    call(folder / "bin/pip", "install", "--quiet", "mypy")
    return folder / "bin"


@pytest.fixture
def clone():
    call("git", "clone", "--quiet", ROOT, "clone")
    return Path("clone").resolve()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_outside_the_checkout_and_types_are_seen(source, programs, clone):
    call(programs / "pip", "uninstall", "--quiet", "--yes", "ensbench")
    if source == "wheel":
        call(programs / "pip", "wheel", "--quiet", "--no-deps", clone)
    call(programs / "pip", "install", "--quiet", *list(Path().glob("*.whl")) or [f"git+{clone.as_uri()}"])
    clone.rename("gone")
    assert "deep ensemble equivalent" in call(programs / "ensbench", "demo").stdout
    assert Path("demo/dee.png").stat().st_size
    assert 'has type "float", variable has type "str"' in call(programs / "mypy", "-c", TYPED, check=False).stdout
