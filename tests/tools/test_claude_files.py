"""Someone who comes from Claude Code keeps their set-up."""

import json

import pytest

from prime.core.errors import UsageError
from prime.tools.user_messages import compose
from support.harness import json_lines
from support.model_server import Code


@pytest.fixture
def claude(tmp_path, workspace):
    state = {
        "mcpServers": {"everywhere": {"command": "a"}, "off": {"command": "b"}},
        "projects": {
            str(workspace): {
                "mcpServers": {"here": {"url": "http://x"}},
                "disabledMcpServers": ["off"],
            },
            "/other": {"mcpServers": {"there": {"command": "c"}}, "history": "\ud83d"},
        },
    }
    files = {
        "claude/.claude.json": json.dumps(state),
        "claude/CLAUDE.md": "\ufeffBe brief. See @style.md, and not `@other.md`.\r\n",
        "claude/style.md": "Use tabs. @CLAUDE.md",
        "claude/other.md": "Never read.",
        "claude/settings.json": '{"hooks": {}, "theme": "dark"}',
        "claude/commands/git/Fix.md": "---\nargument-hint: [n] [who]\n---\nFix $1 for $2.",
        "claude/agents/critic.md": "---\nname: reviewer\ntools: Read\n---\nFind fault.",
        "claude/skills/tidy/SKILL.md": "Sort imports.",
        "claude/agents/talk.md": "---\ndescription: As in\nuser: a\nuser: b\n---\nTalk.",
        "work/.claude/commands/plain.md": "Status: !`git status`. It costs $10.",
        "work/.claude/commands/all.md": "Do $ARGUMENTS, first $0 and $ARGUMENTS[1].",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)


def test_instructions_commands_roles_and_servers_are_read_in_place(harness, server, claude):
    server.script_by_task(
        Fix=[Code("done(spawn('Look', role='reviewer').result())")], Look=["Fine."]
    )

    assert harness.command('/git:fix 12 "the team"').stdout == "Fine.\n"
    (system, task), (role, _) = ([m["content"] for m in r["messages"]] for r in server.requests)
    assert task.startswith("Fix 12 for the team.\n") and role.endswith("Find fault.")
    assert all(
        x in system for x in ("Be brief", "Use tabs", "reviewer", "Servers: here, everywhere\n")
    )
    assert "Never read" not in system


def test_a_command_takes_its_arguments(claude, workspace):
    def text(typed):
        return compose(typed, workspace).text

    assert (
        text("/FIX 3") == "Fix 3 for $2."
        and text("/all it's $1") == "Do it's $1, first it's and $1."
    )
    assert text("/plain now").startswith("Status: !`git status`. It costs $10.\n\nnow\n\n[Where")
    assert text(r"/fix C:\tmp b c") == "Fix C:\\tmp for b.\n\nC:\\tmp b c"
    assert text("/tidy up").startswith("Sort imports.\n\n[This skill's files")
    assert text("/usr is full") == "/usr is full" and text(" /fix") == " /fix"


def test_the_doctor_lists_what_was_found_and_what_was_ignored(harness, server, claude):
    flags = "--json", "--model=openai/scripted", f"--base-url={server.url}"
    said = {
        each["name"]: each["detail"] for each in json_lines(harness.cli("doctor", *flags).stdout)
    }

    assert "style.md" in said["instructions"] and "/git:fix" in said["commands"]
    assert said["roles"] == "reviewer, talk" and "hooks in" in said["ignored"]
    assert "here (" in said["mcp"] and "off (turned off)" in said["mcp"]


def test_a_price_shifts_no_argument_and_an_unreadable_command_is_not_sent(workspace):
    (folder := workspace / ".claude/commands").mkdir(parents=True)
    (folder / "review.md").write_text("Review $1 for $2, at $0.50.")
    (folder / "old.md").write_bytes(b"PK\0\0")

    assert compose("/review 'a b' it's", workspace).text == "Review a b for it's, at $0.50."
    with pytest.raises(UsageError, match="UTF-8"):
        compose("/old", workspace)
