"""The helpers that a session has beyond the usual ones, and the host's side of them."""

import asyncio
import contextlib
import functools
import importlib.util
import json
import webbrowser
from collections.abc import Callable
from typing import Any

from prime.agent.prompts import Prompts
from prime.core.errors import PrimeError
from prime.core.events import Json
from prime.core.home import Home
from prime.core.settings import Settings
from prime.sessions.toolbox import Consent
from prime.tools import search
from prime.tools.connection import Connection
from prime.tools.servers import Catalogue
from prime.tools.services import Services
from prime_kernels.kernel import Power

_ANSWER_CHARACTERS = 50_000_000


def has_browser() -> bool:
    return bool(importlib.util.find_spec("playwright"))


class Tools:
    def __init__(
        self, home: Home, settings: Settings, catalogue: Catalogue, services: Services | None = None
    ) -> None:
        self._services = services
        self._more = services.powers() if services else {}
        self._settings, self._catalogue = settings, catalogue
        login = self._login if settings.wait_for_approval and not settings.audience else None
        self._connections = {
            name: Connection(server, home, login) for name, server in catalogue.servers.items()
        }

    def lines(self, prompts: Prompts) -> dict[str, str]:
        """For the system prompt, by helper."""
        lines = {"web": prompts.say("tool_search" if self._settings.search else "tool_web")}
        if has_browser():
            lines["browser"] = prompts.say("tool_browser")
        if self._connections:
            names = (
                name if name.isidentifier() else f"mcp[{name!r}]" for name in self._connections
            )
            lines["mcp"] = prompts.say("tool_mcp", names=", ".join(names))
        if profiles := ", ".join(self._settings.profiles):
            lines["sandbox"] = prompts.say("tool_sandbox", names=profiles)
        return lines | {name: prompts.say(f"tool_{name}") for name in self._more}

    def attend(self, announce: Callable[[str], None]) -> None:
        self._announce = announce
        if self._services:
            self._services.announce = announce
        for problem in self._catalogue.problems:
            announce(problem)

    def powers(self, consent: Consent) -> dict[str, Power]:
        powers: list[Power] = [self.web_search, self.mcp_servers, self.mcp_tools, self.mcp_call]
        powers += [power for each in self._more.values() for power in each]
        return {each.__name__: functools.partial(each, consent) for each in powers}

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._connections.values()))

    async def web_search(self, consent: Consent, query: str, limit: int) -> list[Json]:
        if why := search.obstacle(self._settings):
            raise PrimeError(why)
        if consent.is_offline:
            await consent.require("network", "", f"To search for: {query}")
        return await search.search(self._settings, query, limit)

    async def mcp_servers(self, _: Consent) -> list[str]:
        return list(self._connections)

    async def mcp_tools(self, consent: Consent, server: str, fresh: bool) -> list[Json]:
        tools = await (await self._permitted(consent, server)).tools(fresh=fresh)
        return [
            {"name": name, "description": each.description or "", "schema": each.input_schema}
            for name, each in tools.items()
        ]

    async def mcp_call(self, consent: Consent, server: str, tool: str, arguments: Json) -> Json:
        connection = await self._permitted(consent, server)
        hints = getattr((await connection.tools()).get(tool), "annotations", None)
        if consent.mode == "plan" and not (hints and hints.read_only_hint):
            raise PrimeError(f"Plan mode changes nothing, and {tool} is not marked as read-only.")
        with consent.working_outside():
            result = await connection.call(tool, arguments)
        if sum(len(_text(part)) for part in result.content) > _ANSWER_CHARACTERS:
            raise PrimeError(f"Its answer is over {_ANSWER_CHARACTERS:,} characters. Ask for less.")
        value = connection.without_secrets(whole := _value(result))
        if result.is_error:
            raise PrimeError(str(value or f"{tool} failed, and did not say why."))
        pictures = list(filter(None, map(_picture, result.content)))
        return {"value": value, "pictures": pictures, "masked": value != whole}

    async def _permitted(self, consent: Consent, name: str) -> Connection:
        """A server runs outside the sandbox, and may have the network."""
        project = self._catalogue.servers[name].project
        if project and not project.is_trusted(self._settings.trusted):
            content = project.content.decode(errors="replace")
            await consent.require("trust", project.identity, content)
        if consent.is_offline and name not in self._settings.allow_mcp:
            await consent.require("mcp", name)
        return self._connections[name]

    async def _login(self, url: str) -> None:
        self._announce(f"An MCP server asks you to log in. If no browser opens, go to {url}")
        await asyncio.to_thread(webbrowser.open, url)


def _value(result: Any) -> Any:
    if (structured := result.structured_content) is not None and not result.is_error:
        wrapped = isinstance(structured, dict) and structured.keys() == {"result"}
        value = structured["result"] if wrapped else structured  # as Python's SDK wraps plain ones
    else:
        value = "\n".join(_text(part) for part in result.content if not _picture(part))
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _picture(part: Any) -> str | None:
    inner = getattr(part, "resource", part)
    is_picture = str(getattr(inner, "mime_type", "")).startswith("image/")
    return getattr(inner, "data", getattr(inner, "blob", None)) if is_picture else None


def _text(part: Any) -> str:
    inner = getattr(part, "resource", part)
    return str(getattr(inner, "text", f"[{part.type} {getattr(inner, 'uri', '')}]"))
