"""An agent's configuration makes the opening of each request: its system prompt and its tool."""

import datetime
import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from prime.agent.prompts import Prompts, fence, is_short, tool_schema
from prime.agent.variant_hooks import helpers_of
from prime.core.events import Configured, Json
from prime.core.settings import Settings
from prime.models.base import ModelProfile


@dataclass(frozen=True)
class AgentConfig:
    """All that an agent is told before its task."""

    prompts: Prompts
    settings: Settings
    workspace: Path
    instructions: dict[Path, str]
    date: datetime.date
    confined: bool = False
    role: str | None = None  # None for the root agent
    notes: tuple[str, ...] = ()
    tools: Mapping[str, str] = field(default_factory=dict)  # helpers that are set up, with a line
    remote: str | None = None  # where its kernel is
    find_role: Callable[[str], str | None] = lambda _: None  # gives a role's text, by its name
    has_own_tmp: bool = True  # whether the sandbox has a /tmp that cells can write

    @property
    def subagent(self) -> bool:
        return self.role is not None

    def configure(self, model: str, profile: ModelProfile, sampling: Json) -> Configured:
        render, settings = self.prompts.render, self.settings
        form = "fenced" if profile.tools is False else "tool"
        short = is_short(settings.prompt, profile)
        system = render(
            "system-short" if short else "system",
            how=render("how_either" if profile.tools is None else f"how_{form}"),
            cell_timeout=f"{settings.cell_timeout:g}",
            surroundings=self._surroundings(),
            tools="".join(f"{line}\n" for line in self._tool_lines(profile)),
        )
        standing = [
            render("instructions", path=p, text=text) for p, text in self.instructions.items()
        ]
        standing = [*self._additions(), *standing, *self.notes]
        if self.subagent and not short:
            standing.append(render("subagent"))
        if self.role:
            standing.append(self.role)
        opening = [{"role": "system", "content": "\n\n".join([system, *standing])}]
        noted = ""
        if short and form == "fenced":
            opening += self._examples()
            noted = fence(render("acknowledgement"))  # a small model would else repeat notes back
        tools = [tool_schema(render("tool"))] if form == "tool" else []
        observation = render(f"observation_{form}")
        window = profile.window and min(profile.window, settings.context_ceiling)
        unseen = render("unseen") if profile.vision is False else ""
        return Configured(model, opening, tools, observation, sampling, noted, window, None, unseen)

    def _tool_lines(self, profile: ModelProfile) -> list[str]:
        render, remotes = self.prompts.render, ", ".join(self.settings.remotes)
        lines = [render("tool_show")] * (profile.vision is not False) + [*self.tools.values()]
        return lines + [render("tool_remote", names=remotes)] * bool(remotes)

    def _additions(self) -> list[str]:
        variant = self.prompts.variant
        roles = [
            f"- {name}: {text.strip().splitlines()[0]}" for name, text in variant.roles.items()
        ]
        listings = {"more_helpers": helpers_of(variant.code), "roles": roles}
        return [self.prompts.render(n, listing="\n".join(x)) for n, x in listings.items() if x]

    def _surroundings(self) -> str:
        render, settings = self.prompts.render, self.settings
        system = render("remote", name=self.remote) if self.remote else platform.system()
        lines = [render("surroundings", workspace=self.workspace, system=system, date=self.date)]
        if self.confined:
            strict = settings.sandbox == "strict"
            note = "sandbox_in_team" if settings.audience else "sandbox"
            network = " " + render("no_network") if strict else ""
            lines.append(
                render(note, network=network, tmp="/tmp" if self.has_own_tmp else "$TMPDIR")
            )
        if settings.check:
            lines.append(render("check", command=settings.check))
        return "\n".join(lines)

    def _examples(self) -> list[Json]:
        messages = []
        for example in self.prompts.examples:
            messages.append({"role": "user", "content": example["task"]})
            messages.append({"role": "assistant", "content": fence(example["code"])})
        return messages
