"""Inputs that are too large are refused early, and leave nothing behind."""

import io

import pytest

from prime.core.errors import UsageError
from prime.sessions import inputs


@pytest.mark.parametrize("source", ["huge", "-"])
def test_a_huge_file_is_refused_unread_and_begins_no_session(harness, workspace, source):
    with (workspace / "huge").open("w+b") as huge:
        huge.truncate(3 * 1024**3)
        result = harness.cli("run", "Read it", "--input", source, stdin=huge)

        assert huge.tell() == 0
    assert result.returncode == 2
    assert "name it in the task" in result.stderr
    assert harness.client().sessions() == []


def test_a_stream_is_read_only_to_the_limit_and_no_input_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_BYTES", 1000)
    stream = io.BytesIO(bytes(5 * 1024**2))
    with pytest.raises(UsageError, match="`large` is over"):
        inputs.keep_inputs({"small": io.BytesIO(b"a"), "large": stream}, tmp_path / "inputs")

    assert stream.read(1)
    assert not [*(tmp_path / "inputs").iterdir()]
