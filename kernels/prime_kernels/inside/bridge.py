"""This script runs a web app in a sandbox with no network, and offers its port as a socket file.

Run it as `python -I bridge.py SOCKET PORT COMMAND`. The file appears once the app listens.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys


async def _pour(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Copy from the reader to the writer until either closes."""
    with contextlib.suppress(ConnectionError), contextlib.closing(writer):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()


async def main(path: str, port: str, command: str) -> int:
    async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            app_reader, app_writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(_pour(reader, app_writer), _pour(app_reader, writer))

    app = await asyncio.create_subprocess_shell(command, env={**os.environ, "PORT": port})
    while app.returncode is None:
        try:
            (await asyncio.open_connection("127.0.0.1", port))[1].close()
        except OSError:
            await asyncio.sleep(0.05)
        else:
            async with await asyncio.start_unix_server(forward, path):
                await app.wait()
    return await app.wait()


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:])))
