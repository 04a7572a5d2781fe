"""`prime mcp` lists MCP servers, and logs in to them."""

import sys
from typing import Any

import click

from prime.cli import exit_codes, options
from prime.cli.context import open_runtime
from prime.cli.terminal import print_error, print_lines, print_listing, print_remark
from prime.core.errors import UsageError
from prime.core.text import counted


@click.group()
def mcp() -> None:
    """See the MCP servers that Prime finds, and log in to them."""


@mcp.command("list")
@options.cwd
@options.as_json
def list_(cwd: str | None, as_json: bool) -> None:
    """List the servers and the files that name them. None is started."""
    from prime.app.trust import is_trusted
    from prime.tools.mcp_servers import find_servers

    with open_runtime(cwd) as runtime:
        found = find_servers(runtime.home, runtime.folder)
        rows: list[dict[str, Any]] = [
            {
                "name": name,
                "type": server.definition.type,
                "file": str(server.file),
                "trusted": is_trusted(runtime, server.project),
            }
            for name, server in found.servers.items()
        ]
    for problem in found.problems:
        print_error(problem)
    table = [
        (row["name"], row["type"], row["file"], "" if row["trusted"] else "not trusted")
        for row in rows
    ]
    print_listing(rows, ["NAME", "TYPE", "FILE", ""], table, as_json)
    sys.exit(exit_codes.WRONG_USAGE if found.problems else 0)


@mcp.command()
@click.argument("name")
@options.cwd
def login(name: str, cwd: str | None) -> None:
    """Connect to a server, log in if it asks for that, and list its tools."""
    import asyncio
    import contextlib
    import webbrowser

    from prime.app.trust import is_trusted
    from prime.core.home import Home
    from prime.tools.mcp_connection import McpConnection
    from prime.tools.mcp_servers import find_servers

    async def open_browser(url: str) -> None:
        print_remark(f"If no browser opens, go to {url}")
        await asyncio.to_thread(webbrowser.open, url)

    async def tools(connection: McpConnection) -> list[str]:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(connection.close)
            return list(await connection.tools())

    with open_runtime(cwd) as runtime:
        if not (server := find_servers(runtime.home, runtime.folder).servers.get(name)):
            raise UsageError(f"There is no MCP server {name!r}. See `prime mcp list`.")
        if not is_trusted(runtime, server.project):
            raise UsageError(
                f"{server.file} is not trusted. Read it, and run `prime approvals trust .mcp.json`."
            )
    names = asyncio.run(tools(McpConnection(server, Home.find(), open_browser)))
    print_lines(f"{name} has {counted(len(names), 'tool')}: {', '.join(names)}")
