"""All that the user can ask for by name. Completion, the palette, keys and help are made from this.

To add a screen, put it in `screens/` and open it from a command here.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from prime.app import request_wording
from prime.app.rewind_and_fork import fork_session, list_rewinds
from prime.core.errors import UsageError
from prime.core.events import Requested
from prime.core.home import Home
from prime.core.picks import remember
from prime.core.text import spelled_out
from prime.library.editor import LibraryEditor
from prime.models.selection import typed_address
from prime.sessions.files.entries import is_shown
from prime.tui.editor import edit
from prime.tui.prompt import typed_as
from prime.tui.rewinding import go_back
from prime.tui.screens.archive import ArchiveScreen
from prime.tui.screens.diffs import DiffScreen
from prime.tui.screens.help import HelpScreen, Palette
from prime.tui.screens.library import ChangeScreen, LibraryScreen
from prime.tui.screens.models import ModelScreen
from prime.tui.screens.picker import Choice, ListScreen
from prime.tui.screens.sessions import SessionScreen
from prime.tui.screens.steps import StepScreen
from prime_skills.entry import Kind

if TYPE_CHECKING:
    from prime.tui.chat import Chat

_MODES = {
    "auto": "cells run in the sandbox, and ask only for more",
    "ask": "each cell is shown before it runs",
    "plan": "files are read-only",
}
_CELL_ANSWERS = {"once": "Run it", "auto": "Run it, and stop asking", "deny": "Refuse"}
_ANSWERS = {"once": "Allow once", "session": "Allow for this session"}
_ANSWERS |= {"always": "Allow always, in this folder", "deny": "Refuse"}

Action = Callable[["Chat", str], Awaitable[None]]


@dataclass(frozen=True)
class Command:
    name: str
    argument: str
    about: str
    key: str | None
    run: Action


COMMANDS: dict[str, Command] = {}


def command(usage: str, about: str, key: str | None = None) -> Callable[[Action], Action]:
    def register(run: Action) -> Action:
        name, _, argument = usage.partition(" ")
        COMMANDS[name] = Command(name, argument, about, key, run)
        return run

    return register


@command("help", "Show the keys and commands", "f1")
async def _help(chat: "Chat", _: str) -> None:
    await chat.app.push_screen(HelpScreen(list(COMMANDS.values())))


@command("palette", "Search the commands", "ctrl+p")
async def _palette(chat: "Chat", _: str) -> None:
    if name := await chat.app.push_screen_wait(Palette(list(COMMANDS.values()))):
        await chat.run(name)


@command("new", "Start a new session")
async def _new(chat: "Chat", _: str) -> None:
    _require_rest(chat)
    await chat.open(None)


@command("resume [WORDS]", "Search sessions, and resume or attach to one", "ctrl+r")
async def _resume(chat: "Chat", words: str) -> None:
    screen = SessionScreen(chat.controls, chat.link.session, words)
    if (session := await chat.app.push_screen_wait(screen)) and session != chat.link.session:
        _require_rest(chat)
        await chat.open(session)


@command("continue", "Go on with a turn that was cut short")
async def _continue(chat: "Chat", _: str) -> None:
    session = _session(chat)
    status = chat.controls.info(session).status
    if status in ("running", "done", "new") and not chat.controls.has_unread(session):
        raise UsageError("No turn was cut short. Type a message instead.")
    chat.controls.resume(session)
    chat.posted()


@command("interrupt", "Stop the agent, and keep its variables", "escape")
async def _interrupt(chat: "Chat", _: str) -> None:
    link, prompt = chat.link, chat.app.prompt
    if not prompt.has_focus:
        prompt.focus()
    elif link.agent != link.session:
        chat.look_at(link.session)
    elif link.session:
        chat.withdraw()
        chat.conversation.action_jump(to_end=True)
        for agent in _working(chat):
            chat.controls.interrupt(agent)


@command("stop", "Stop only the agent that is shown")
async def _stop(chat: "Chat", _: str) -> None:
    chat.controls.stop(chat.link.agent or _session(chat))


@command("agent [NAME]", "Open a subagent, to read and message it")
async def _agent(chat: "Chat", name: str) -> None:
    agents = {agent.id: agent for agent in chat.controls.agents(_session(chat))}
    choices = [Choice(a.id, a.name or "main", a.status) for a in agents.values()]
    named = [choice.value for choice in choices if name in (choice.value, choice.label)]
    if agent := named[0] if len(named) == 1 else await _pick(chat, "Open an agent", choices, name):
        chat.look_at(agent, agents[agent].name)
        chat.app.prompt.focus()


@command("panes", "Show or hide the agents and variables", "f2")
async def _panes(chat: "Chat", _: str) -> None:
    chat.side.display = not chat.side.display


@command("unfold", "Unfold or fold all reasoning, cells and diffs", "ctrl+o")
async def _unfold(chat: "Chat", _: str) -> None:
    chat.conversation.unfold_all()


@command("diff [STEP]", "Show the edits of the session, or of a step", "f3")
async def _diff(chat: "Chat", step: str) -> None:
    edits = await asyncio.to_thread(chat.controls.read.edits, _session(chat), _number(step))
    what = f"step {step}" if step else "this session"
    if edits := {path: edit for path, edit in edits.items() if is_shown(*edit)}:
        await chat.app.push_screen(DiffScreen(chat.controls, f"Edits of {what}", edits))
    else:
        chat.app.tell(f"No file was changed in {what}.")


@command("rewind [STEP] [PART]", "Go back to a step: all, or only conversation, files or a path")
async def _rewind(chat: "Chat", words: str) -> None:
    _require_rest(chat)
    if not chat.link.owned and chat.controls.local.runtime.store.is_open(session := _session(chat)):
        raise UsageError(f"Another Prime has session {session} open. End that first, or /fork.")
    step, _, part = words.partition(" ") if words.split(" ")[0].isdecimal() else ("", "", words)
    part = part.strip().removeprefix("@")
    scope: dict[str, Any] = {"paths": [part]} if part else {}
    scope = {"only": part} if part in ("conversation", "files") else scope
    screen = StepScreen(chat.controls.local, _session(chat), _number(step), scope)
    if (chosen := await chat.app.push_screen_wait(screen)) is not None:
        went_back = await go_back(chat, chosen, scope)
        if went_back and part in ("", "conversation") and (message := screen.tasks.get(chosen)):
            chat.app.prompt.give_back(typed_as(message))


@command("redo", "Take back a rewind")
async def _redo(chat: "Chat", _: str) -> None:
    _require_rest(chat)
    if not (
        rewinds := await asyncio.to_thread(
            list_rewinds, chat.controls.local.runtime, _session(chat)
        )
    ):
        raise UsageError("This session has not been rewound, so there is nothing to undo.")
    choices = [
        Choice(str(r.number), f"Return to step {r.from_step}", f"as before rewind {r.number}")
        for r in reversed(rewinds)
    ]
    if number := "1" if len(rewinds) == 1 else await _pick(chat, "Take back a rewind", choices):
        await go_back(chat, None, {"before": int(number)})


@command("fork [STEP]", "Go on from a step in a new session and folder")
async def _fork(chat: "Chat", step: str) -> None:
    _require_rest(chat)
    screen = StepScreen(chat.controls.local, _session(chat), _number(step), None)
    if (chosen := await chat.app.push_screen_wait(screen)) is not None:
        plan = await asyncio.to_thread(
            fork_session, chat.controls.local.runtime, _session(chat), chosen
        )
        await chat.open(plan.session)
        chat.app.prompt.focus()
        chat.app.tell(f"Forked at step {plan.step} into {chat.controls.workspace(plan.session)}.")


@command("model [NAME]", "Pick the model, also in the middle of a turn")
async def _model(chat: "Chat", name: str) -> None:
    controls = chat.controls.local
    session = chat.link.session
    if name:
        controls.switch_model(session, await typed_address(name, controls.settings(session)))
    elif address := await chat.app.push_screen_wait(ModelScreen(controls, session)):
        controls.switch_model(session, address)


@command("mode [NAME]", "Run cells freely, ask for each, or only plan", "ctrl+t")
async def _mode(chat: "Chat", name: str) -> None:
    choices = [Choice(mode, mode, about) for mode, about in _MODES.items()]
    mode = name if name else await _pick(chat, "Pick a mode", choices)
    if mode:
        chat.controls.set_mode(chat.link.session, mode)


@command("allow [SCOPE]", "Grant the request: once, session or always")
async def _allow(chat: "Chat", scope: Any) -> None:
    chat.controls.decide(_session(chat), _request(chat).id, True, scope.lower() or "once")


@command("deny [WHY]", "Refuse the request")
async def _deny(chat: "Chat", why: str) -> None:
    chat.controls.decide(_session(chat), _request(chat).id, False, comment=why)


@command("decide", "Pick an answer to the request", "f4")
async def _decide(chat: "Chat", _: str) -> None:
    request = _request(chat)
    answers = _CELL_ANSWERS if request.need == "cell" else _ANSWERS
    choices = [Choice(answer, label) for answer, label in answers.items()]
    if answer := await _pick(chat, spelled_out(request_wording.heading(request)), choices):
        scope: Any = answer if answer in ("session", "always") else "once"
        if answer == "auto":
            chat.controls.set_mode(chat.link.session, "auto")
        chat.controls.decide(_session(chat), request.id, answer != "deny", scope)


@command("grants", "List what is always allowed, and revoke it")
async def _grants(chat: "Chat", _: str) -> None:
    choices = [
        Choice(each.id, f"{each.need} {each.subject}", each.workspace)
        for each in chat.controls.local.runtime.store.grants.all()
    ]
    screen = ListScreen("Always allowed", choices)
    screen.keys = "enter revokes"
    if grant := await chat.app.push_screen_wait(screen):
        chat.app.tell(f"Revoked: {chat.controls.local.runtime.store.grants.remove(grant).subject}")


@command("compact [FOCUS]", "Summarise the context now")
async def _compact(chat: "Chat", focus: str) -> None:
    if not chat.controls.read.last_step(_session(chat)):
        raise UsageError("There is nothing to compact yet.")
    chat.controls.compact(_session(chat), focus)
    chat.posted()
    chat.app.tell("The context is compacted before the next step.")


@command("good [COMMENT]", "Thumbs up for the work so far")
async def _good(chat: "Chat", comment: str) -> None:
    chat.controls.feedback(_session(chat), True, comment)
    chat.link.host()
    chat.app.tell("Noted.")


@command("bad [COMMENT]", "Thumbs down, and what would have been better")
async def _bad(chat: "Chat", comment: str) -> None:
    chat.controls.feedback(_session(chat), False, comment)
    chat.link.host()  # which also learns from it
    chat.app.tell("Noted.")


def _library(name: str, kind: Kind, about: str) -> None:
    @command(f"{name} [WORDS]", about)
    async def show(chat: "Chat", words: str) -> None:
        await chat.app.push_screen(LibraryScreen(_users_editor(chat), kind, name.title(), words))


_library("skills", "skill", "Read, write and delete skills")
_library("memory", "memory", "Likewise, the facts that Prime keeps")
_library("prompts", "prompt", "Likewise, notes for the system prompt")
_library("roles", "role", "Likewise, briefs for subagents")


@command("changes [WORDS]", "See, approve and undo what was learned", "f5")
async def _changes(chat: "Chat", words: str) -> None:
    await chat.app.push_screen(ChangeScreen(_users_editor(chat), words))


@command("archive [WORDS]", "Browse, fork and promote variants of the harness", "f8")
async def _archive(chat: "Chat", words: str) -> None:
    if key := await chat.app.push_screen_wait(ArchiveScreen(chat.controls.local.runtime, words)):
        _require_rest(chat)
        variant = chat.controls.local.runtime.archive.find(key)
        await chat.open(chat.controls.local.create(variant))
        chat.app.tell(f"This is a new session, with the variant {variant.name}.")


@command("train", "Show what the weights are learning, and pause that", "f9")
async def _train(chat: "Chat", _: str) -> None:
    from prime.tui.screens.training import TrainingScreen

    await chat.app.push_screen(TrainingScreen(chat.controls.local.runtime))


@command("copy", "Copy the last answer, or what is selected")
async def _copy(chat: "Chat", _: str) -> None:
    block, agent = chat.conversation.selected, chat.link.agent or _session(chat)
    if not (text := block.source if block else chat.controls.read.last_answer(agent)):
        raise UsageError("There is no answer to copy yet.")
    chat.app.copy_to_clipboard(text)
    chat.app.tell("Copied.")


@command("editor", "Write the message in $EDITOR", "ctrl+g")
async def _editor(chat: "Chat", _: str) -> None:
    chat.app.prompt.message = await edit(chat.app, chat.app.prompt.message)


@command("theme [NAME]", "Pick light, dark or other colours")
async def _theme(chat: "Chat", name: str) -> None:
    themes = chat.app.available_themes
    choices = [Choice(key, key, "dark" if theme.dark else "light") for key, theme in themes.items()]
    known = [each for each in (name.lower(), f"textual-{name.lower()}") if each in themes]
    if theme := known[0] if known else await _pick(chat, "Pick a theme", choices, name):
        chat.app.theme = theme
        home = Home.find()
        home.create()
        remember(home, theme=theme)


@command("quit", "Leave. A turn that runs here is interrupted", "ctrl+q")
async def _quit(chat: "Chat", _: str) -> None:
    chat.app.exit()


async def _pick(
    chat: "Chat", title: str, choices: list[Choice[str]], words: str = ""
) -> str | None:
    return await chat.app.push_screen_wait(ListScreen(title, choices, words))


def _session(chat: "Chat") -> str:
    if not chat.link.session:
        raise UsageError("This session is empty. Send a message first, or /resume another.")
    return chat.link.session


def _users_editor(chat: "Chat") -> LibraryEditor:
    loop = asyncio.get_running_loop()

    def complain(problem: str) -> None:
        loop.call_soon_threadsafe(lambda: chat.app.notify(spelled_out(problem), markup=False))

    return chat.controls.local.runtime.users_editor(chat.link.session, complain)


def _request(chat: "Chat") -> Requested:
    if not (request := chat.status.request.request):
        raise UsageError("No request is waiting.")
    return request


def _working(chat: "Chat") -> list[str]:
    """The root if it works, as that stops the others, and else those that the user woke."""
    agents = chat.controls.agents(chat.link.session) if chat.link.session else []
    working = [agent.id for agent in agents if agent.status == "running"]
    return working[:1] if chat.link.session in working else working


def _require_rest(chat: "Chat") -> None:
    if chat.link.owned and _working(chat):
        raise UsageError("The agent is at work. Wait for it, or press Esc first.")


def _number(step: str) -> int | None:
    if step and not step.isdecimal():
        raise UsageError(f"{step!r} is not a step's number. Give one, or leave it out.")
    return int(step[:18]) if step else None
