"""The prompt, the scrolling view, and text that must stay text."""

import json
import os
import pty
import re
import select
import subprocess
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prime.agent.streaming_reply import StreamingReply
from prime.app.diffs import diff
from prime.core import events as e
from prime.store.file_contents import FileContents
from prime.tui import driver
from prime.tui.conversation import MAX_ENTRIES, PAGE_ENTRIES
from support.harness import PRIME
from support.model_server import Code, deltas
from support.screen import store_session, tui

NASTY = "[/tmp/out] [b]x[/b] [@click=app.quit]y[/] \x1b[2J\x1b]0;owned\x07\x9b z"


def numbers(user):
    return [int(number) for number in re.findall(r"number (\d+)\.", user.screen())]


async def test_markup_and_escape_codes_stay_text_everywhere(harness, server, workspace):
    code = f"print({NASTY!r}); open('[b]\\x1b[2J.txt', 'w').write({NASTY!r})"
    code += f"; globals()['[/v]\\x1b[2J'] = 1  # {NASTY}"
    answer = f"{NASTY} &#27;[2J\n\n| [/h] |\n|---|\n| [/c] |\n\n# [/t]\n\n```[/l]\n[/f]\n```"
    server.script(Code(code), deltas({"reasoning": NASTY}, {"content": answer}))
    async with tui(harness, (130, 60)) as user:
        await user.paste(NASTY)
        screens = [user.screen()]
        await user.press("enter", "ctrl+o")
        await user.sees("[/f]", "[/c]", "[/t]", "[/v]", "± [b].txt", "↳ [/tmp/out] [b]x[/b]")
        await user.rests()
        screens.append(user.screen())
        for command, sign in [("diff", "+[/tmp"), ("resume", "> [/tmp"), ("rewind 0", "remove")]:
            await user.say(f"/{command}")
            await user.sees(sign, "[b]")
            screens.append(user.screen())
            await user.press("escape")

    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f]", "".join(screens))
    assert server.last_message(0) == NASTY


async def test_a_long_paste_is_one_message(harness, server):
    lines = [f"line {number}" for number in range(5000)]
    server.script("Read.")
    async with tui(harness) as user:
        await user.type("Look: ")
        await user.paste("\r".join(lines))
        await user.sees("Look: [paste 1: 5,000 lines]")
        assert user.session is None
        await user.press("enter")
        await user.sees("Read.", "4,992 more lines")

        assert [m.text for m in user.seen(e.UserMessage)] == ["Look: " + "\n".join(lines)]


async def test_the_view_stays_put_while_text_streams_and_through_a_resize(harness, server):
    gate = threading.Event()
    more = [{"content": f"Paragraph {number}.\n\n"} for number in range(40)]
    server.script(deltas({"content": "Begun.\n\n"}, gate.wait, *more, {"content": "The end."}))
    async with tui(harness, (80, 24), session=store_session(harness.workspace, 10)) as user:
        await user.say("Go on")
        await user.sees("Begun.")
        await user.press("pageup")
        await user.misses("Begun.")
        before = numbers(user)
        gate.set()
        await user.rests()
        await user.pilot.pause(0.3)
        assert numbers(user) == before != []
        await user.pilot.resize_terminal(130, 24)
        await user.sees("Variables")
        assert numbers(user) == before
        await user.press("tab", "end")
        await user.sees("The end.")
        await user.pilot.resize_terminal(60, 15)
        await user.sees("The end.", "tokens")


async def test_a_long_session_pages_both_ways_with_no_gap_and_few_widgets(harness):
    async with tui(harness, (80, 50), session=store_session(harness.workspace, 90)) as user:
        await user.sees("Counted.")
        view, met = user.app.chat.conversation, set()
        assert len(view.entries) == PAGE_ENTRIES
        for key, goal in (("pageup", "Prime in"), ("pagedown", "Counted.")):
            met.clear()
            while goal not in user.screen():
                met.update(numbers(user))
                await user.press(key)
                await user.pilot.pause(0.25)
                met.update(numbers(user))
                assert len(view.entries) <= MAX_ENTRIES + PAGE_ENTRIES
            assert met | set(numbers(user)) == set(range(1, 91))
        await user.press("tab", "home")
        await user.sees("number 1.")


async def test_the_prompt_completes_recalls_and_takes_several_lines(harness, server, workspace):
    for name in ("src/main.py", "src/my notes.md", "build/main.o"):
        (workspace / name).parent.mkdir(exist_ok=True)
        (workspace / name).touch()
    (workspace / ".gitignore").write_text("build\n")
    server.script("Fine.")
    async with tui(harness) as user:
        prompt = user.app.prompt
        await user.type("See @MAIN")
        await user.sees("src/main.py")
        assert "main.o" not in user.screen()
        await user.press("tab", "ctrl+j")
        await user.type("@mynotes")
        await user.sees("my notes.md")
        await user.press("tab", "enter")
        await user.sees("Fine.")
        assert server.last_message() == 'See @src/main.py \n@"src/my notes.md"'
        await user.say("half a thought", "up")
        assert prompt.text.startswith("See")
        await user.press("down")
        assert prompt.text == "half a thought"
        await user.press("ctrl+c")
        await user.say("/hel")
        await user.sees("In the prompt")
        await user.press("escape", "question_mark")
        await user.sees("In the prompt")
        await user.press("escape", "ctrl+p")
        await user.say("colours")
        await user.say("textual-light")
        await user.until(lambda: user.app.theme == "textual-light")

        assert user.app.chat.controls.settings(None).theme == "textual-light"


def test_in_a_real_terminal_with_an_editor_and_no_colour(harness, server):
    server.script("Seen it.")
    ours, theirs = pty.openpty()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in harness.settings.items()]
    variables = {"EDITOR": "echo ' and more' >>", "NO_COLOR": "1", "PRIME_NOTIFY_AFTER": "0"}
    process = subprocess.Popen(
        [*PRIME, *flags],
        cwd=harness.workspace,
        env=os.environ | variables | {"VISUAL": "", "TERM": "xterm-256color"},
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
    )
    harness.processes.append(process)
    written = b""

    def after(text, keys):
        nonlocal written
        deadline = time.monotonic() + 40
        while text not in written:
            assert time.monotonic() < deadline, written[-2000:]
            written += os.read(ours, 65536) if select.select([ours], [], [], 0.1)[0] else b""
        os.write(ours, keys)

    after(b"/ commands", b"typed\x07")
    after(b"and more", b"\r")
    after(b"\x1b]9;Prime: done: typed and more", b"unsent")
    after(b"unsent", b"\x11")
    after(b"Go on with: prime --resume", b"")

    assert process.wait(20) == 0
    assert b"You had not sent this:\r\nunsent" in written
    assert server.last_message() == "typed and more"
    colours = re.findall(rb"[34]8;2;(\d+);(\d+);(\d+)", written)
    assert all(len(set(colour)) == 1 for colour in colours)


@pytest.mark.parametrize(
    ("arguments", "complaint"), [([], "prime run"), (["status"], "No such command")]
)
def test_without_a_terminal_or_with_a_mistyped_command_nothing_opens(harness, arguments, complaint):
    result = harness.cli(*arguments, stdin=subprocess.DEVNULL)

    assert result.returncode == 2
    assert complaint in result.stderr


@given(st.text(), st.integers(1, 9))
def test_streamed_code_is_always_a_start_of_the_whole(code, size):
    arguments, draft = json.dumps({"code": code}), StreamingReply()
    for start in range(0, len(arguments), size):
        draft.feed(e.Delta("code", arguments[start : start + size]))
        assert code.startswith("".join(draft.parts()[2]).removesuffix("\ufffd"))

    assert draft.parts()[2] == [code]


@given(*[st.lists(st.sampled_from("abc"), max_size=30)] * 2)
def test_a_diff_turns_the_old_file_into_the_new(tmp_path_factory, old, new):
    contents = FileContents(tmp_path_factory.getbasetemp() / "contents")
    entries = [f"file 644 {contents.put(chr(10).join(lines).encode())}" for lines in (old, new)]
    lines, at = list(old), 0
    for line in diff(contents, "f", *entries).lines:
        if line[0] == "@":
            at = int(line.split()[-1]) - 1
        elif line[0] == "-":
            assert lines.pop(at) == line[1:]
        else:
            lines[at:at] = [line[1:]] * (line[0] == "+")
            assert lines[at] == line[1:]
            at += 1

    assert lines == new


def parsed(pieces):
    parser = driver.InputParser()
    messages = [message for piece in pieces for message in parser.feed(piece)]
    return [getattr(each, "key", None) or getattr(each, "text", "refused") for each in messages]


@given(st.text("a\r\x1b[201", min_size=1), st.integers(1, 20))
def test_a_paste_is_whole_and_the_keys_around_it_stay_however_the_input_is_cut(pasted, size):
    text = f"x\x1b[200~{pasted}\x1b[201~\x1b[Ay"

    assert parsed(text[at : at + size] for at in range(0, len(text), size)) == [
        "x",
        pasted,
        "up",
        "y",
    ]


def test_a_paste_whose_end_never_comes_does_not_take_the_keyboard(monkeypatch):
    parser = driver.InputParser()
    assert [*parser.feed("\x1b[200~half"), *parser.pause()] == []
    monkeypatch.setattr(driver, "_STALL_SECONDS", 0)

    assert [each.text for each in parser.pause()] == ["half"]
    assert [each.key for each in parser.feed("x")] == ["x"]


async def test_a_paste_too_long_for_a_message_is_refused_and_what_was_typed_stays(harness):
    pieces = ["\x1b[200~", *["x" * 10**6] * 20, "\x1b[201~y"]
    assert parsed(pieces) == ["refused", "y"]
    async with tui(harness) as user:
        await user.type("Look: ")
        user.app.post_message(driver.PasteRefused())
        await user.sees("Save it in a file")

        assert user.app.prompt.message == "Look: "
