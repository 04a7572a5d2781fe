"""The helpers that a session has beyond the usual ones, and the host's side of them."""

import asyncio
import functools
import importlib.util
import webbrowser

from prime.agent.extension import AgentContext, Extension, Permissions
from prime.agent.prompts import Prompts
from prime.core.errors import PrimeError
from prime.core.events import Json, Notice
from prime.core.home import Home
from prime.core.settings import Settings
from prime.tools import web_search
from prime.tools.mcp_connection import McpConnection
from prime.tools.mcp_results import answer_of
from prime.tools.mcp_servers import McpCatalogue
from prime.tools.services import ServiceCalls
from prime_kernels.kernel import HostCall


def has_browser() -> bool:
    return bool(importlib.util.find_spec("playwright"))


class ToolsExtension(Extension):
    """Gives cells web search, the user's MCP servers, and the services of `prime serve`."""

    def __init__(
        self,
        home: Home,
        settings: Settings,
        catalogue: McpCatalogue,
        services: ServiceCalls | None = None,
    ) -> None:
        self._services = services
        self._more = services.host_calls() if services else {}
        self._settings, self._catalogue = settings, catalogue
        login = self._login if settings.wait_for_approval and not settings.audience else None
        self._connections = {
            name: McpConnection(server, home, login) for name, server in catalogue.servers.items()
        }

    def lines(self, prompts: Prompts) -> dict[str, str]:
        """For the system prompt, by helper."""
        lines = {"web": prompts.render("tool_search" if self._settings.search else "tool_web")}
        if has_browser():
            lines["browser"] = prompts.render("tool_browser")
        if self._connections:
            names = (
                name if name.isidentifier() else f"mcp[{name!r}]" for name in self._connections
            )
            lines["mcp"] = prompts.render("tool_mcp", names=", ".join(names))
        if profiles := ", ".join(self._settings.profiles):
            lines["sandbox"] = prompts.render("tool_sandbox", names=profiles)
        return lines | {name: prompts.render(f"tool_{name}") for name in self._more}

    def on_open(self, root: AgentContext) -> None:
        def announce(text: str) -> None:
            root.recorder.record(Notice(text))

        self._announce = announce
        if self._services:
            self._services.announce = announce
        for problem in self._catalogue.problems:
            announce(problem)

    def host_calls(self, agent: AgentContext) -> dict[str, HostCall]:
        host_calls: list[HostCall] = [
            self.web_search,
            self.mcp_servers,
            self.mcp_tools,
            self.mcp_call,
        ]
        host_calls += [self.mcp_about]
        host_calls += [host_call for each in self._more.values() for host_call in each]
        return {each.__name__: functools.partial(each, agent.permissions) for each in host_calls}

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._connections.values()))

    async def web_search(self, permissions: Permissions, query: str, limit: int) -> list[Json]:
        if why := web_search.obstacle(self._settings):
            raise PrimeError(why)
        if permissions.is_offline:
            await permissions.require("network", "", f"To search for: {query}")
        return await web_search.search(self._settings, query, limit)

    async def mcp_servers(self, _: Permissions) -> list[str]:
        return list(self._connections)

    async def mcp_tools(self, permissions: Permissions, server: str, fresh: bool) -> list[Json]:
        tools = await (await self._permitted(permissions, server)).tools(fresh=fresh)
        return [
            {"name": name, "description": each.description or "", "schema": each.input_schema}
            for name, each in tools.items()
        ]

    async def mcp_about(self, permissions: Permissions, server: str) -> str:
        return await (await self._permitted(permissions, server)).instructions()

    async def mcp_call(
        self, permissions: Permissions, server: str, tool: str, arguments: Json
    ) -> Json:
        connection = await self._permitted(permissions, server)
        hints = getattr((await connection.tools()).get(tool), "annotations", None)
        if permissions.mode == "plan" and not (hints and hints.read_only_hint):
            raise PrimeError(f"Plan mode changes nothing, and {tool} is not marked as read-only.")
        with permissions.working_outside():
            result = await connection.call(tool, arguments)
        whole, files = answer_of(result)
        answer = connection.without_secrets(whole)
        if result.is_error:
            said = "\n".join(str(each) for each in (answer["text"], answer["value"]) if each)
            raise PrimeError(said or f"{tool} failed, and did not say why.")
        return {**answer, "files": files, "masked": answer != whole}

    async def _permitted(self, permissions: Permissions, name: str) -> McpConnection:
        """A server runs outside the sandbox, and may have the network."""
        project = self._catalogue.servers[name].project
        if project and not project.is_trusted(self._settings.trusted):
            await permissions.require("trust", project.identity, project.text)
        if permissions.is_offline and name not in self._settings.allow_mcp:
            await permissions.require("mcp", name)
        return self._connections[name]

    async def _login(self, url: str) -> None:
        self._announce(f"An MCP server asks you to log in. If no browser opens, go to {url}")
        await asyncio.to_thread(webbrowser.open, url)
