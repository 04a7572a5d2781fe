"""Prime as users install it: into a clean environment, and run from another folder."""

import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from support.harness import SANDBOX
from support.model_server import Code

ROOT = Path(__file__).parents[2]


def uv(*arguments):
    subprocess.run([find_uv_bin(), "--quiet", *arguments], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(("source", "python"), [("wheel", "python3.13"), ("git", None)])
def test_an_install_runs_a_task(tmp_path, workspace, server, tool, source, python):
    package = f"git+file://{ROOT}"
    if source == "wheel":
        uv("build", ROOT, "--out-dir", tmp_path / "dist")  # by way of the source distribution
        [package] = (tmp_path / "dist").glob("*.whl")
    uv("venv", tmp_path / "clean", "--python", tool(python) if python else sys.executable)
    uv("pip", "install", "--python", tmp_path / "clean", "-c", ROOT / "constraints.txt", package)
    (workspace / "n.txt").write_text("6")
    server.script(Code("done(int(open('n.txt').read()) * 7)"))

    def prime(*arguments):
        command = [tmp_path / "clean/bin/prime", "run", "--sandbox", SANDBOX, "Work", *arguments]
        return subprocess.run(command, cwd=workspace, capture_output=True, text=True)

    ran = prime("--base-url", server.url)
    assert ran.stdout == "42\n", ran.stderr
    assert "pip install '.[local]'" in prime("--model", "local/any").stderr
    assert not list((tmp_path / "clean").glob("lib/*/site-packages/torch"))


def test_help_imports_nothing_heavy():
    code = "import sys, prime.cli.main; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())

    assert not loaded & {"sqlalchemy", "textual", "litellm", "lancedb", "dspy", "yaml"}
