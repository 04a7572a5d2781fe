"""One MCP server, started when it is first needed, and again after it has ended."""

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

START_SECONDS, _LOGIN_SECONDS = 60, 300
_MOST_TOOLS, _MOST_PAGES = 10_000, 1000
_EVENT_BYTES = 4 * mcp_results.MAX_CHARACTERS  # the SDK's own limit is less than one screenshot
_SHORTEST_SECRET = 12

Login = Callable[[str], Awaitable[object]]  # is given the URL that the user must open


class McpConnection:
    def __init__(self, server: McpServer, home: Home, login: Login | None) -> None:
        self._server, self._home, self._login = server, home, login
        key = hashlib.sha256(f"{server.file} {server.name}".encode()).hexdigest()[:16]
        self._log = home.cache / f"mcp-{key}.log"
        self._holder: asyncio.Task[None] | None = None
        self._starting = asyncio.Lock()
        self._kind = server.definition.type
        self._secrets: list[str] = []
        self._refusal = ""  # of a login. The SDK passes on no cause

    async def tools(self, *, fresh: bool = False) -> dict[str, Any]:
        """A server can gain and lose tools while it runs."""
        client, known = await self._connected()
        if fresh:
            from mcp.shared.exceptions import MCPError

            try:
                listed = await _listed(client)
            except MCPError:  # it has ended, and lists them as it starts again
                await self._drop(client)
                return await self.tools()
            known.clear()
            known |= listed
        return known

    async def instructions(self) -> str:
        """Return what the server says of how to use its tools."""
        client, _ = await self._connected()
        return str(self.without_secrets(client.instructions or ""))

    async def call(self, tool: str, arguments: dict[str, Any], *, may_resend: bool = True) -> Any:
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
            is_forgotten = is_refusal and await _is_forgotten(client, error)
            if is_forgotten or not is_refusal:
                await self._drop(client)
            if is_forgotten and may_resend:  # the server has not run it
                return await self.call(tool, arguments, may_resend=False)
            raise self._failure(error) from error

    def without_secrets(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.without_secrets(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self.without_secrets, value))
        for secret in self._secrets if isinstance(value, str) else ():
            value = value.replace(secret, "[secret]")
        return value

    async def close(self) -> None:
        if holder := self._holder:
            self._holder = None
            if self._ready.done():
                self._ending.set()
            else:
                holder.cancel()
            await asyncio.gather(holder, return_exceptions=True)

    async def _drop(self, client: Any) -> None:
        """Close the connection, unless another call has replaced it meanwhile."""
        async with self._starting:
            if self._ready.done() and self._ready.result()[0] is client:
                await self.close()

    async def _connected(self) -> tuple[Any, dict[str, Any]]:
        async with self._starting:
            if error := await self._start():
                failure = self._failure(error)
                if not await self._start_as_older(error):
                    raise failure from error
            client, tools = self._ready.result()
            return client, tools

    async def _start(self) -> BaseException | None:
        """Connect if that is needed. Returns why it has failed."""
        if not self._holder or self._holder.done():
            self._ready: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
            self._ending, self._holder = asyncio.Event(), asyncio.create_task(self._hold())
        holder = self._holder
        await asyncio.wait([self._ready, holder], return_when="FIRST_COMPLETED")
        return None if self._ready.done() else _first(holder.exception())

    async def _start_as_older(self, error: BaseException) -> bool:
        """Try SSE at a URL that refuses streamable HTTP, as MCP advises."""
        from mcp.shared.exceptions import MCPError

        if self._kind != "http" or not isinstance(error, MCPError):
            return False
        self._kind = "sse"
        if await self._start():
            self._kind = "http"
        return self._kind == "sse"

    async def _hold(self) -> None:
        """The SDK's contexts must be left by the task that entered them."""
        sdk = await asyncio.to_thread(importlib.import_module, "mcp")
        logging.getLogger("mcp").addHandler(logging.NullHandler())  # each stray line is an error
        async with (
            asyncio.timeout(START_SECONDS) as self._deadline,
            self._transport() as transport,
            sdk.Client(
                transport, validate_tool_results=False, middleware=[mcp_repairs.mend]
            ) as client,
        ):
            tools = await _listed(client)
            self._deadline.reschedule(None)
            self._ready.set_result((client, tools))
            await self._ending.wait()

    @contextlib.asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        import httpx2
        from mcp.client.sse import sse_client
        from mcp.client.stdio import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        server, own = self._server, self._server.definition
        named = {name: server.expand(value) for name, value in (own.env | own.headers).items()}
        words = self._command() if own.type == "stdio" else [server.expand(own.url)]
        self._note_secrets(named, words)
        if own.type == "stdio":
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
        url, headers = words[0], {k: v.strip() for k, v in named.items()}
        auth = None if "authorization" in map(str.lower, headers) else self._oauth(url)
        if self._kind == "sse":
            # A stream may be silent for as long as the session lasts.
            yield sse_client(
                url, headers, sse_read_timeout=None, auth=auth, max_sse_event_size=_EVENT_BYTES
            )
            return
        patience = httpx2.Timeout(START_SECONDS, read=None)  # a call has the cell's limit
        async with httpx2.AsyncClient(headers=headers, auth=auth, timeout=patience) as http:
            yield streamable_http_client(url, http_client=http, max_sse_event_size=_EVENT_BYTES)

    def _command(self) -> list[str]:
        own, expand = self._server.definition, self._server.expand
        command = os.path.expanduser(expand(own.command))  # noqa: PTH111 - a Path would drop its ./
        whole = not own.args and not os.path.exists(command)  # as some editors allow
        words = shlex.split(command) if whole else [command, *map(expand, own.args)]
        return [str(self._server.folder) if each == "." else each for each in words]

    def _folder(self) -> Path:
        """`python -m` and `npx` would take a program from the folder that they start in."""
        server = self._server
        if server.definition.cwd or not server.is_general:
            return server.folder / Path(server.expand(server.definition.cwd)).expanduser()
        (empty := self._home.cache / "mcp").mkdir(exist_ok=True)
        return empty

    def _oauth(self, url: str) -> Any:
        from mcp.client.oauth import BrowserAuth, FileOAuthStore

        async def open_url(address: str) -> None:
            if not self._login:
                name = shlex.quote(self._server.name)
                self._refusal = f"It needs a login. The user can run: prime mcp login {name}"
                raise PrimeError(self._refusal)
            self._deadline.reschedule(None if self._ready.done() else _in(_LOGIN_SECONDS))
            await self._login(address)

        store = FileOAuthStore(self._home.data / "oauth", encryption_key=None)
        return BrowserAuth("Prime", store=store, open_url=open_url).for_server(url)

    def _note_secrets(self, named: dict[str, str], words: list[str]) -> None:
        """Not a value that could as well be a word or a path, as answers would be spoilt."""
        pairs = [*os.environ.items(), *named.items(), *pairwise(words)]
        pairs += [pair for word in words for pair in re.findall(r"([\w-]+)=([^&]+)", word)]
        found = {
            value.removeprefix("Bearer ").strip()
            for name, value in pairs
            if not name.startswith("PRIME_")
            if name.lower() == "authorization" or is_secret(name.replace("-", "_"), value)
        }
        keys = [
            x for x in found if len(x) >= _SHORTEST_SECRET and not (x.isalpha() or x[0] in "/~")
        ]
        self._secrets = sorted(keys, key=len, reverse=True)

    def _failure(self, error: BaseException) -> PrimeError:
        if self._refusal:
            error, self._refusal = PrimeError(self._refusal), ""
        why = str(error) or repr(error)
        if isinstance(error, TimeoutError):
            why = f"It did not start within {START_SECONDS} s"
        if not (isinstance(error, PrimeError) or (self._ready.done() and self._holder)):
            printed = self._log.read_text(errors="replace") if self._log.exists() else ""
            why = f"{why.rstrip('.')}. Check it in {self._server.file}.\n{plain(printed)}"
        text = self.without_secrets(f"The MCP server {self._server.name} failed. {why.strip()}")
        return PrimeError(clip(text, 2000))


def _first(error: BaseException | None) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error or PrimeError("It ended as it started.")


async def _listed(client: Any) -> dict[str, Any]:
    """Return the tools of all pages. The list ends where its cursors or its tools repeat."""
    tools, cursors = dict[str, Any](), list[str | None]([None])
    while len(tools) < _MOST_TOOLS and len(cursors) <= _MOST_PAGES:
        page = await client.list_tools(cursor=cursors[-1])
        new = {each.name: each for each in page.tools if each.name not in tools}
        tools |= new
        if not page.next_cursor or page.next_cursor in cursors or (page.tools and not new):
            break
        cursors.append(page.next_cursor)
    return tools


async def _is_forgotten(client: Any, refusal: Exception) -> bool:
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


def _in(seconds: float) -> float:
    return asyncio.get_running_loop().time() + seconds
