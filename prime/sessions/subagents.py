"""This module is the host's side of the `spawn`, `agents` and `parent` helpers."""

import asyncio
import dataclasses
import itertools
import re
import secrets
import shlex
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from prime.agent.extension import AgentContext, Extension
from prime.core.errors import PrimeError
from prime.core.events import Json, Nudged, Spawned, TurnEnded, UserMessage
from prime.core.text import clip
from prime.sessions.agent_tree import AgentTree, AwakeAgent
from prime.sessions.kernel_providers import remote_workspace
from prime.store.inbox import check_message
from prime_kernels.kernel import HostCall

_NAME = re.compile(r"\w[\w .-]{0,63}")
_NOTE_CHARACTERS = 4000
_NAMES_CHARACTERS = 300
_GIT_OUTPUT_CHARACTERS = 1000
_STOPPED = TurnEnded("failed", reason="Its parent stopped it.")
_PARENT_ENDED = TurnEnded("interrupted", reason="Its parent's turn ended.")


class Subagents(Extension):
    """This extension spawns one agent's subagents, passes messages, and reports their endings."""

    def __init__(
        self,
        tree: AgentTree,
        owner: AwakeAgent,
        owners_parent: str | None,
        make_child: Callable[..., AwakeAgent],
    ) -> None:
        self._tree = tree
        self._owner = owner
        self._owners_parent = owners_parent
        self._make_child = make_child
        self._render = owner.config.prompts.render
        self._spawned = owner.recorder.state.subagents
        if self._spawned:  # a fork's log also names those of the session that it came from
            own = self._tree.store.statuses(owner.recorder.session)
            for name in [name for name, each in self._spawned.items() if each.agent not in own]:
                del self._spawned[name]
        self.awake: dict[str, AwakeAgent] = {}
        self._unreported: dict[str, TurnEnded] = {}
        self._spawning = asyncio.Lock()

    def host_calls(self, agent: AgentContext) -> dict[str, HostCall]:
        host_calls: list[HostCall] = [
            self.spawn,
            self.send,
            self.result,
            self.stop,
            self.tell_parent,
            self.status,
            self.statuses,
            self.folder,
            self._tree.providers.piece,  # It fetches a value from another machine.
        ]
        return {host_call.__name__: host_call for host_call in host_calls}

    def find(self, session: str) -> AwakeAgent | None:
        """Return the subagent with that session, or None if a rewind has taken it back."""
        names = [name for name, each in self._spawned.items() if each.agent == session]
        return self._wake(names[0]) if names else None

    def describe_work(self) -> list[str]:
        return [f"{name} ({status})" for name, status in self._statuses().items()]

    def is_working(self) -> bool:
        return any(child.running for child in self.awake.values())

    def ended(self, name: str, ending: TurnEnded) -> None:
        """Note a subagent's ending for the parent's next step, unless the parent stopped it."""
        if ending != _STOPPED:
            self._unreported[name] = ending

    def before_step(self, agent: AgentContext) -> None:
        """Report the subagents that have ended with nobody waiting for them, failures first."""
        unreported = self._unreported
        self._unreported = {}
        endings = sorted(unreported.items(), key=lambda item: item[1].status == "done")
        lines = [f"{name}: {end.status}. {end.reason or ''}".strip() for name, end in endings]
        listing = clip("\n".join(lines), _NOTE_CHARACTERS // 4)
        if lines:
            agent.recorder.record(Nudged(self._render("subagents_ended", listing=listing)))

    async def interrupt(self) -> None:
        """Stop all running subagents, and wait until they have ended."""
        working = [(child, child.running) for child in self.awake.values() if child.running]
        for child, _ in working:
            child.stop(_PARENT_ENDED)
        await asyncio.gather(*(task for _, task in working), return_exceptions=True)

    async def close(self) -> None:
        await self.interrupt()  # those that the user has woken
        for child in list(self.awake.values()):
            await child.close()

    async def spawn(
        self,
        task: str,
        name: str | None,
        role: str | None,
        model: str | None,
        inputs: dict[str, list[str]],
        worktree: bool,
        remote: str | None,
    ) -> str:
        """Create a subagent, start it on the task, and return its name."""
        check_message(task)
        async with self._spawning:  # git makes one worktree at a time
            name = self._check_new_name(name)
            tree = self._tree
            owner = self._owner
            remote = remote or owner.config.remote
            folder = owner.config.workspace
            if remote and remote != owner.config.remote:
                folder = remote_workspace(tree.settings, remote)
            if worktree:
                folder = await self._add_worktree(folder, remote)
            tree.subagents += 1
            variant = owner.config.prompts.variant.id
            session = tree.store.create(folder, variant, parent=owner.recorder.session, name=name)
            # An unknown role goes in the task, as a cell's text must not join a system prompt.
            if role and owner.config.find_role(role) is None:
                task = f"{task}\n\n{self._render('role_given', role=role)}"
            # Post the task first, so that a subagent which the log names always has one.
            tree.store.post(session, self._message(task, inputs))
            owner.recorder.record(
                Spawned(name, session, str(folder), role and tree.secrets.mask(role), model, remote)
            )
        self._wake(name).start()
        return name

    async def send(self, name: str, text: str, inputs: dict[str, list[str]]) -> None:
        """Post a message to a subagent, and start it if it is idle."""
        self._tree.store.post(self._spawn_event(name).agent, self._message(text, inputs))
        self._unreported.pop(name, None)
        self._wake(name).start()

    async def result(self, name: str, timeout: float | None) -> Json:
        """Wait for a subagent's answer, resuming it if it is unfinished. Raise if it gives none."""
        child = self._wake(name)
        ending = child.recorder.state.ended
        unfinished = not ending or ending.status in ("interrupted", "limit")
        if child.running or unfinished or child.recorder.log.has("message"):
            running = child.start()
            done, _ = await asyncio.wait([running], timeout=timeout)
            if not done:
                raise PrimeError(f"{name} is still at work after {timeout:g} s.")
            ending = running.result()
        await self._tree.unload_longest_idle()
        self._unreported.pop(name, None)
        assert ending
        if ending.status != "done":
            raise PrimeError(f"{name} gave no answer ({ending.status}): {ending.reason}")
        # The value is on the child's machine, whose provider may not exist yet after a resume.
        self._tree.providers.provider(child.config.remote)
        return {"text": ending.answer, "value": ending.value}

    async def stop(self, name: str) -> None:
        self._spawn_event(name)
        if (child := self.awake.get(name)) and (running := child.running):
            child.stop(_STOPPED)
            await asyncio.wait([running])

    async def tell_parent(self, text: str) -> None:
        """Post a note from this agent to its parent's inbox."""
        assert self._owners_parent
        note = self._render(
            "from_subagent", name=self._owner.name, text=clip(text, _NOTE_CHARACTERS)
        )
        message_event = self._tree.secrets.masked(Nudged(note, rejects=True))
        self._tree.store.post(self._owners_parent, message_event)

    async def status(self, name: str) -> str:
        return self._tree.store.find(self._spawn_event(name).agent).status

    async def statuses(self) -> dict[str, str]:
        return self._statuses()

    async def folder(self, name: str) -> str:
        return self._spawn_event(name).workspace

    def _statuses(self) -> dict[str, str]:
        found = self._tree.store.statuses(self._owner.recorder.session) if self._spawned else {}
        return {name: found[each.agent] for name, each in self._spawned.items()}

    def _check_new_name(self, name: str | None) -> str:
        """Return the name for a new subagent. Raise if it is invalid or a limit is reached."""
        settings = self._tree.settings
        if self._owner.depth >= settings.max_depth:
            raise PrimeError(f"Subagents go only {settings.max_depth} deep. Do this yourself.")
        if self._tree.subagents >= settings.max_subagents:
            raise PrimeError(
                f"The session has its limit of {settings.max_subagents:,} subagents. "
                "Give this to one that you have, with .send(), or do it yourself."
            )
        if name is None:
            names = (f"agent-{n}" for n in itertools.count(len(self._spawned) + 1))
            return next(name for name in names if name not in self._spawned)
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise PrimeError("A name has up to 64 letters, digits, spaces, dots and hyphens.")
        if name in self._spawned:
            raise PrimeError(f"{name} exists. Use agents[{name!r}].send(), or another name.")
        return name

    def _spawn_event(self, name: str) -> Spawned:
        if name not in self._spawned:
            known = clip(", ".join(self._spawned), _NAMES_CHARACTERS) or "none"
            raise PrimeError(f"You have no subagent {name!r}. You have: {known}.")
        return self._spawned[name]

    def _wake(self, name: str) -> AwakeAgent:
        """Return the subagent's runner, loading it into memory if that is needed."""
        if name not in self.awake:
            spawned = self._spawn_event(name)
            own = self._owner.config
            settings = replace(own.settings, check=None, min_time=None, min_tokens=None)
            role = (spawned.role and own.find_role(spawned.role)) or ""
            config = dataclasses.replace(
                own,
                settings=settings,
                workspace=Path(spawned.workspace),
                role=role,
                remote=spawned.remote,
            )
            log = self._tree.store.claim(spawned.agent)
            child = self._make_child(log, config, name=name, model=spawned.model)
            self.awake[name] = child
            self._tree.idle[spawned.agent] = child
        return self.awake[name]

    def _message(self, text: str, inputs: dict[str, list[str]]) -> UserMessage:
        listing = ", ".join(f"`{name}` ({kind})" for name, (_, kind) in inputs.items())
        note = self._render("inputs", listing=listing) if inputs else ""
        return UserMessage(
            self._tree.secrets.mask(text), {name: path for name, (path, _) in inputs.items()}, note
        )

    async def _add_worktree(self, repository: Path, remote: str | None) -> Path:
        """Add a git worktree. Do it in the sandbox, as git runs hooks that a cell may have made."""
        key = secrets.token_hex(4)
        provider = self._tree.providers.provider(remote)
        folder = await provider.scratch() / "worktrees" / key
        words = [
            "git",
            "-C",
            str(repository),
            "worktree",
            "add",
            "-q",
            "-b",
            f"prime/{key}",
            str(folder),
        ]
        made = await provider.run(
            shlex.join(words), self._tree.settings.cell_timeout, _GIT_OUTPUT_CHARACTERS
        )
        if made.exit_code != 0:
            raise PrimeError(f"A worktree needs a git repository with a commit. {made.output}")
        return folder
