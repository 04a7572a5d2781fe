"""The manual describes every command, setting, event and helper, and its links work."""

import re
import runpy
import typing
from pathlib import Path

import pytest

from prime.core.events import Event
from prime.core.settings import Settings
from prime.tui.commands import COMMANDS
from prime_kernels.inside.helpers import HELPERS

ROOT = Path(__file__).parents[2]


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_the_command_reference_is_up_to_date():
    render = runpy.run_path(str(ROOT / "docs/generate_commands.py"))["render"]

    assert page("commands.md") == render(), "The CLI has changed. Run `make docs`."


def test_every_setting_is_described():
    assert [
        name for name in Settings.__struct_fields__ if f"`{name}`" not in page("settings.md")
    ] == []


@pytest.mark.parametrize("event", typing.get_args(Event))
def test_every_event_is_described_with_its_fields(event):
    [row] = re.findall(rf"^\| `{event.__struct_config__.tag}` \|(.*?)\|", page("log.md"), re.M)

    assert tuple(re.findall(r"`(\w+)`", row)) == event.__struct_fields__


def test_every_helper_is_described():
    assert [name for name in HELPERS if f"`{name}" not in page("cells.md")] == []


def test_every_command_of_the_tui_is_described():
    assert [name for name in COMMANDS if f"`/{name}" not in page("tui.md")] == []


def test_links_lead_somewhere():
    for file in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", file.read_text()):
            text = (file.parent / (target or file.name)).read_text()
            assert not anchor or f"# {anchor.replace('-', ' ')}\n" in text.lower().replace(
                "-", " "
            ), (file, anchor)
