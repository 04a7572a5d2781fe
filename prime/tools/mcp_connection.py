"""Connect to one MCP server when it is first needed, and again after it has ended."""

import asyncio
import contextlib
import hashlib
import importlib
import logging
import os
import re
import shlex
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

from prime.core.errors import PrimeError
from prime.core.home import Home
from prime.core.text import clip
from prime.tools import mcp_repairs, mcp_results
from prime.tools.mcp_servers import McpServer
from prime_kernels.environment import is_secret
from prime_kernels.output import plain
from prime_kernels.programs import search_path

START_SECONDS = 60
_LOGIN_SECONDS = 300
_MAX_TOOLS = 10_000
_MAX_PAGES = 1000
_EVENT_BYTES = 4 * mcp_results.MAX_CHARACTERS  # the SDK's own limit is less than one screenshot
_SHORTEST_SECRET = 12
_FAILURE_CHARACTERS = 2000

Login = Callable[[str], Awaitable[object]]  # is given the URL that the user must open


class McpConnection:
    """The connection starts one MCP server or reaches it by URL, and calls its tools."""

    def __init__(self, server: McpServer, home: Home, login: Login | None) -> None:
        self._server = server
        self._home = home
        self._login = login
        key = hashlib.sha256(f"{server.file} {server.name}".encode()).hexdigest()[:16]
        self._log = home.cache / f"mcp-{key}.log"
        self._connection_task: asyncio.Task[None] | None = None
        self._starting = asyncio.Lock()
        self._kind = server.definition.type
        self._secrets: list[str] = []
        self._login_refusal = ""  # kept here, as the SDK passes on no cause

    async def tools(self, *, fresh: bool = False) -> dict[str, Any]:
        """Return the server's tools by name.

        With `fresh`, list them again, as a server can gain and lose tools while it runs.
        """
        client, known = await self._connected()
        if fresh:
            from mcp.shared.exceptions import MCPError

            try:
                listed = await _list_tools(client)
            except MCPError:  # it has ended, and lists them as it starts again
                await self._drop(client)
                return await self.tools()
            known.clear()
            known |= listed
        return known

    async def instructions(self) -> str:
        """Return the server's instructions on how to use its tools."""
        client, _ = await self._connected()
        return str(self.without_secrets(client.instructions or ""))

    async def call(self, tool: str, arguments: dict[str, Any], *, may_resend: bool = True) -> Any:
        """Call a tool. Resend the call once if the server refused it for an unknown session."""
        # A call cannot be sent twice, so this finds out first whether the server has ended.
        await self.tools(fresh=self._kind != "http")
        client, _ = await self._connected()
        from mcp.shared.exceptions import ConnectionClosedError, MCPError

        try:
            return await client.call_tool(tool, arguments)
        except Exception as error:
            is_refusal = isinstance(error, MCPError) and not isinstance(
                error, ConnectionClosedError
            )
            is_forgotten = is_refusal and await _is_session_unknown(client, error)
            if is_forgotten or not is_refusal:
                await self._drop(client)
            if is_forgotten and may_resend:  # the server has not run it
                return await self.call(tool, arguments, may_resend=False)
            raise self._failure(error) from error

    def without_secrets(self, value: Any) -> Any:
        """Return a JSON value with the secrets that the server was given masked."""
        if isinstance(value, dict):
            return {key: self.without_secrets(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self.without_secrets, value))
        if isinstance(value, str):
            for secret in self._secrets:
                value = value.replace(secret, "[secret]")
        return value

    async def close(self) -> None:
        if task := self._connection_task:
            self._connection_task = None
            if self._ready.done():
                self._closing.set()
            else:
                task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def _drop(self, client: Any) -> None:
        """Close the connection, unless another call has replaced it meanwhile."""
        async with self._starting:
            if self._ready.done() and self._ready.result()[0] is client:
                await self.close()

    async def _connected(self) -> tuple[Any, dict[str, Any]]:
        async with self._starting:
            if error := await self._start():
                failure = self._failure(error)
                if not await self._fall_back_to_sse(error):
                    raise failure from error
            client, tools = self._ready.result()
            return client, tools

    async def _start(self) -> BaseException | None:
        """Connect if that is needed. Return the error if it fails."""
        if not self._connection_task or self._connection_task.done():
            self._ready: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
            self._closing = asyncio.Event()
            self._connection_task = asyncio.create_task(self._keep_open())
        task = self._connection_task
        await asyncio.wait([self._ready, task], return_when="FIRST_COMPLETED")
        return None if self._ready.done() else _first_cause(task.exception())

    async def _fall_back_to_sse(self, error: BaseException) -> bool:
        """Try SSE at a URL that refuses streamable HTTP, as MCP advises."""
        from mcp.shared.exceptions import MCPError

        if self._kind != "http" or not isinstance(error, MCPError):
            return False
        self._kind = "sse"
        if await self._start():
            self._kind = "http"
        return self._kind == "sse"

    async def _keep_open(self) -> None:
        """Open the connection, and keep it open until `close`.

        This is a task of its own, as the SDK's contexts must be left by the task that entered them.
        """
        sdk = await asyncio.to_thread(importlib.import_module, "mcp")
        logging.getLogger("mcp").addHandler(logging.NullHandler())  # each stray line is an error
        async with (
            asyncio.timeout(START_SECONDS) as self._deadline,
            self._transport() as transport,
            sdk.Client(
                transport, validate_tool_results=False, middleware=[mcp_repairs.repair]
            ) as client,
        ):
            tools = await _list_tools(client)
            self._deadline.reschedule(None)
            self._ready.set_result((client, tools))
            await self._closing.wait()

    @contextlib.asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        import httpx2
        from mcp.client.sse import sse_client
        from mcp.client.stdio import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        server = self._server
        definition = self._server.definition
        named = {
            name: server.expand(value)
            for name, value in (definition.env | definition.headers).items()
        }
        words = self._command() if definition.type == "stdio" else [server.expand(definition.url)]
        self._collect_secrets(named, words)
        if definition.type == "stdio":
            variables = {**os.environ, "PATH": search_path([server.folder])}
            variables |= {"CLAUDE_PROJECT_DIR": str(server.folder), **named}
            if not (os.sep in words[0] or shutil.which(words[0], path=variables["PATH"])):
                remedy = f"Install it, or give its whole path in {server.file}."
                raise PrimeError(f"{words[0]} is not on the PATH outside the workspace. {remedy}")
            process = StdioServerParameters(
                command=words[0], args=words[1:], env=variables, cwd=self._folder()
            )
            with self._log.open("w") as log:
                yield stdio_client(process, log)
            return
        url = words[0]
        headers = {k: v.strip() for k, v in named.items()}
        auth = None if "authorization" in map(str.lower, headers) else self._oauth(url)
        if self._kind == "sse":
            # A stream may be silent for as long as the session lasts.
            yield sse_client(
                url, headers, sse_read_timeout=None, auth=auth, max_sse_event_size=_EVENT_BYTES
            )
            return
        timeout = httpx2.Timeout(START_SECONDS, read=None)  # a call has the cell's limit
        async with httpx2.AsyncClient(headers=headers, auth=auth, timeout=timeout) as http:
            yield streamable_http_client(url, http_client=http, max_sse_event_size=_EVENT_BYTES)

    def _command(self) -> list[str]:
        definition = self._server.definition
        expand = self._server.expand
        # A Path would drop a leading "./".
        command = os.path.expanduser(expand(definition.command))  # noqa: PTH111
        is_whole_line = not definition.args and not os.path.exists(command)  # as some editors allow
        words = shlex.split(command) if is_whole_line else [command, *map(expand, definition.args)]
        return [str(self._server.folder) if each == "." else each for each in words]

    def _folder(self) -> Path:
        """Return the folder to start the server in.

        A server that is set up for all folders starts in an empty one, as `python -m` and `npx`
        would take a program from the workspace.
        """
        server = self._server
        if server.definition.cwd or not server.is_general:
            return server.folder / Path(server.expand(server.definition.cwd)).expanduser()
        empty = self._home.cache / "mcp"
        empty.mkdir(exist_ok=True)
        return empty

    def _oauth(self, url: str) -> Any:
        from mcp.client.oauth import BrowserAuth, FileOAuthStore

        async def open_url(address: str) -> None:
            if not self._login:
                name = shlex.quote(self._server.name)
                self._login_refusal = f"It needs a login. The user can run: prime mcp login {name}"
                raise PrimeError(self._login_refusal)
            self._deadline.reschedule(None if self._ready.done() else _deadline_in(_LOGIN_SECONDS))
            await self._login(address)

        store = FileOAuthStore(self._home.data / "oauth", encryption_key=None)
        return BrowserAuth("Prime", store=store, open_url=open_url).for_server(url)

    def _collect_secrets(self, named: dict[str, str], words: list[str]) -> None:
        """Collect the secrets to mask from the server's variables, headers and command or URL.

        Skip values that could as well be a word or a path, as masking those would spoil answers.
        """
        pairs = [*os.environ.items(), *named.items(), *pairwise(words)]
        pairs += [pair for word in words for pair in re.findall(r"([\w-]+)=([^&]+)", word)]
        found = {
            value.removeprefix("Bearer ").strip()
            for name, value in pairs
            if not name.startswith("PRIME_")
            if name.lower() == "authorization" or is_secret(name.replace("-", "_"), value)
        }
        keys = [
            value
            for value in found
            if len(value) >= _SHORTEST_SECRET and not (value.isalpha() or value[0] in "/~")
        ]
        self._secrets = sorted(keys, key=len, reverse=True)

    def _failure(self, error: BaseException) -> PrimeError:
        if self._login_refusal:
            error = PrimeError(self._login_refusal)
            self._login_refusal = ""
        why = str(error) or repr(error)
        if isinstance(error, TimeoutError):
            why = f"It did not start within {START_SECONDS} s"
        if not (isinstance(error, PrimeError) or (self._ready.done() and self._connection_task)):
            printed = self._log.read_text(errors="replace") if self._log.exists() else ""
            why = f"{why.rstrip('.')}. Check it in {self._server.file}.\n{plain(printed)}"
        text = self.without_secrets(f"The MCP server {self._server.name} failed. {why.strip()}")
        return PrimeError(clip(text, _FAILURE_CHARACTERS))


def _first_cause(error: BaseException | None) -> BaseException:
    """Return the first exception inside any nested groups."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error or PrimeError("It ended as it started.")


async def _list_tools(client: Any) -> dict[str, Any]:
    """Return the tools of all pages. The list ends where its cursors or its tools repeat."""
    tools: dict[str, Any] = {}
    cursors: list[str | None] = [None]
    while len(tools) < _MAX_TOOLS and len(cursors) <= _MAX_PAGES:
        page = await client.list_tools(cursor=cursors[-1])
        new = {each.name: each for each in page.tools if each.name not in tools}
        tools |= new
        if not page.next_cursor or page.next_cursor in cursors or (page.tools and not new):
            break
        cursors.append(page.next_cursor)
    return tools


async def _is_session_unknown(client: Any, refusal: Exception) -> bool:
    """Say whether a refusal was of the session, as after the server's restart, and not the call."""
    from mcp.shared.exceptions import MCPError, SessionNotFoundError

    if isinstance(refusal, SessionNotFoundError):
        return True
    if "session" in str(refusal).lower():  # many servers answer 400, where MCP asks for 404
        try:
            await client.list_tools()
        except MCPError as error:
            return str(error) == str(refusal)
    return False


def _deadline_in(seconds: float) -> float:
    """Return the event loop's time after so many seconds."""
    return asyncio.get_running_loop().time() + seconds
