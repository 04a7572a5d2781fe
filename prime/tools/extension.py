"""This module is the host's side of the helpers for web search, MCP and services."""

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
    """Say whether Playwright is installed, which the `browser` helper needs."""
    return bool(importlib.util.find_spec("playwright"))


class ToolsExtension(Extension):
    """This extension gives cells web search, MCP servers, and the services of `prime serve`."""

    def __init__(
        self,
        home: Home,
        settings: Settings,
        catalogue: McpCatalogue,
        services: ServiceCalls | None = None,
    ) -> None:
        self._services = services
        self._service_calls = services.host_calls() if services else {}
        self._settings = settings
        self._catalogue = catalogue
        login = self._login if settings.wait_for_approval and not settings.audience else None
        self._connections = {
            name: McpConnection(server, home, login) for name, server in catalogue.servers.items()
        }

    def helper_lines(self, prompts: Prompts) -> dict[str, str]:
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
        return lines | {name: prompts.render(f"tool_{name}") for name in self._service_calls}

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
            self.mcp_about,
        ]
        host_calls += [host_call for each in self._service_calls.values() for host_call in each]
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
        tools = await (await self._approved_connection(permissions, server)).tools(fresh=fresh)
        return [
            {"name": name, "description": each.description or "", "schema": each.input_schema}
            for name, each in tools.items()
        ]

    async def mcp_about(self, permissions: Permissions, server: str) -> str:
        """Return a server's instructions on how to use its tools."""
        return await (await self._approved_connection(permissions, server)).instructions()

    async def mcp_call(
        self, permissions: Permissions, server: str, tool: str, arguments: Json
    ) -> Json:
        """Call a server's tool, and return its answer with the server's secrets masked."""
        connection = await self._approved_connection(permissions, server)
        hints = getattr((await connection.tools()).get(tool), "annotations", None)
        if permissions.mode == "plan" and not (hints and hints.read_only_hint):
            raise PrimeError(f"Plan mode changes nothing, and {tool} is not marked as read-only.")
        with permissions.working_outside():
            result = await connection.call(tool, arguments)
        unmasked, files = answer_of(result)
        answer = connection.without_secrets(unmasked)
        if result.is_error:
            message = "\n".join(str(each) for each in (answer["text"], answer["value"]) if each)
            raise PrimeError(message or f"{tool} failed, and did not say why.")
        return {**answer, "files": files, "masked": answer != unmasked}

    async def _approved_connection(self, permissions: Permissions, name: str) -> McpConnection:
        """Return a server's connection, once the user has given any approval that it needs.

        A server runs outside the sandbox, and may have the network.
        """
        project = self._catalogue.servers[name].project
        if project and not project.is_trusted(self._settings.trusted):
            await permissions.require("trust", project.identity, project.text)
        if permissions.is_offline and name not in self._settings.allow_mcp:
            await permissions.require("mcp", name)
        return self._connections[name]

    async def _login(self, url: str) -> None:
        self._announce(f"An MCP server asks you to log in. If no browser opens, go to {url}")
        await asyncio.to_thread(webbrowser.open, url)
