"""What users made with a release keeps working. Nothing in released/ is ever changed."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from support.harness import json_lines
from support.model_server import Code

RELEASED = Path(__file__).parents[1] / "released"


def obey(request):
    return Code(next(x for x in request["messages"][-1]["content"].split("\n\n") if "done(" in x))


def test_a_script_against_the_public_api_passes(server, workspace):
    server.answer = obey
    command = [sys.executable, RELEASED / "script.py", server.url, workspace]

    assert subprocess.check_output(command, text=True) == "passed\n"


@pytest.mark.parametrize("file", [*RELEASED.glob("home-*.tar.gz")], ids=lambda file: file.name)
def test_a_released_home_opens_whole_and_goes_on(harness, server, home, file):
    """It holds what its release printed of it. Later releases may add fields."""
    with tarfile.open(file) as packed:
        packed.extractall(home, filter="data")
    printed = json.loads((home / "printed.json").read_text())

    for words, then in printed.items():
        now = json_lines(harness.cli(*words.split(), "--json").stdout)
        assert then and len(now) == len(then), words
        assert all(new | old == new for old, new in zip(then, now, strict=True)), words
    server.script(Code("done(globals().get('n'))"))
    resumed = harness.command("--resume", printed["sessions list"][-1]["id"], "--cwd=.", "Say n")

    assert printed["sessions list"][-1]["title"][:13] in str(server.requests[0]["messages"])
    assert resumed.stdout == ("6\n" if sys.version_info[:2] == (3, 11) else "None\n")


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the snapshot is of Python 3.11")
def test_a_released_snapshot_keeps_its_functions_and_handles(harness, server, home):
    """Its pickles name modules of `prime_kernels.inside`, which must therefore stay."""
    with tarfile.open(RELEASED / "home-0.1-objects.tar.gz") as packed:
        packed.extractall(home, filter="data")
    [session] = harness.client().sessions()
    uses = "double(4), add_three(4), names_now(), list(listed), library.list(), helper.status"
    server.script(Code(f"done(str([str(each)[:14] for each in ({uses}, text)]))"))

    resumed = harness.command("--resume", session.id, "--cwd=.", "Use them")

    names = "['count-rows']"
    expected = ["8", "7", names, names, "count-rows: Wh", "done", "When counting "]
    assert resumed.stdout == f"{expected}\n", resumed.stderr
