"""This module connects to a Jupyter kernel gateway, and starts Prime's remote server there."""

import asyncio
import base64
import contextlib
import hashlib
import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle
from jupyter_client.jsonutil import json_default
from jupyter_client.session import Session
from tornado.httpclient import AsyncHTTPClient, HTTPClientError, HTTPRequest
from tornado.websocket import WebSocketClosedError, WebSocketError, websocket_connect

from prime_kernels.errors import KernelError
from prime_kernels.kernel import HostCall
from prime_kernels.output import plain
from prime_kernels.remote.rpc import ConnectionLost, RpcChannel

_START_SECONDS = 120
_HEARTBEAT_SECONDS = 10
_HEARTBEAT_TIMEOUT_SECONDS = 60
_MESSAGE_BYTES = 16 * 1024**2
_ENDED_STATES = ("restarting", "dead")
_LOST = "the connection to its gateway was lost"
_FAILURES = OSError, HTTPClientError, WebSocketError, WebSocketClosedError
_BOOT = """
import base64, io, os, pathlib, sys, tempfile, zipfile
assert sys.version_info >= (3, 11), "its kernel needs Python 3.11 or later"
folder = pathlib.Path.home() / ".cache" / "prime-remote" / "code-{digest}"
if not folder.exists():
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = tempfile.mkdtemp(dir=folder.parent)
    zipfile.ZipFile(io.BytesIO(base64.b64decode("{code}"))).extractall(draft + "/site-packages")
    if not folder.exists():
        os.rename(draft, folder)
sys.path.insert(0, str(folder / "site-packages"))
from prime_kernels.remote.server import accept
get_ipython().kernel.comm_manager.register_target("prime", accept)
"""


class KernelGateway:
    """This connection carries an RPC channel over the websocket of one kernel of a gateway."""

    def __init__(self, url: str, token: str | None, served: Mapping[str, HostCall]) -> None:
        self._url = f"{url.rstrip('/')}/api/kernels"
        self._headers = {"Authorization": f"token {token}"} if token else {}
        self._session = Session()
        self._kernel_id = ""
        self._socket: Any = None
        self._tasks: list[asyncio.Task[None]] = []
        self.rpc = RpcChannel(lambda piece: self._send("comm_msg", data={"piece": piece}), served)

    async def open(self, kernel: str | None) -> None:
        """Create a kernel from the named kernel spec, and start the remote server in it."""
        try:
            async with asyncio.timeout(_START_SECONDS):
                created = await self._request(
                    "POST", "", json.dumps({"name": kernel} if kernel else {})
                )
                self._kernel_id = json.loads(created)["id"]
                channels = f"ws{self._url.removeprefix('http')}/{self._kernel_id}/channels"
                self._socket = await websocket_connect(
                    HTTPRequest(channels, headers=self._headers, request_timeout=_START_SECONDS),
                    max_message_size=_MESSAGE_BYTES,
                )
                await self._boot()
        except (*_FAILURES, ValueError, KeyError) as error:
            raise KernelError(str(error) or "it did not answer") from error
        self._send("comm_open", target_name="prime", data={})
        self._tasks = [
            asyncio.create_task(each) for each in (self._listen(), self._send_heartbeats())
        ]

    async def close(self) -> None:
        self.rpc.close("The session has ended.")
        for task in self._tasks:
            task.cancel()
        if self._socket:
            self._socket.close()
        with contextlib.suppress(*_FAILURES):  # then the remote server stops by itself
            if self._kernel_id:
                await self._request("DELETE", f"/{self._kernel_id}", None, seconds=10)

    async def _boot(self) -> None:
        """Send this package to the gateway's kernel, and register the remote server there."""
        code = _packed_code()
        source = _BOOT.format(digest=hashlib.sha256(code).hexdigest()[:16], code=code.decode())
        self._send("execute_request", code=source, silent=True)
        while (message := await self._receive()) and message["msg_type"] != "execute_reply":
            pass
        if not message or message["content"]["status"] != "ok":
            raise KernelError(
                plain(message["content"].get("evalue", "")) if message else "it hung up"
            )

    async def _listen(self) -> None:
        try:
            while message := await self._receive():
                content = message["content"]
                kind = message["msg_type"]
                if kind == "comm_msg":
                    self.rpc.receive(content["data"]["piece"])
                elif kind == "shutdown_reply" or content.get("execution_state") in _ENDED_STATES:
                    break
        finally:
            self.rpc.close(_LOST)

    async def _send_heartbeats(self) -> None:
        with contextlib.suppress(TimeoutError, ConnectionLost):
            while True:
                await asyncio.sleep(_HEARTBEAT_SECONDS)
                await asyncio.wait_for(self.rpc.call("heartbeat"), _HEARTBEAT_TIMEOUT_SECONDS)
        self.rpc.close(_LOST)

    async def _receive(self) -> Any:
        text = await self._socket.read_message()
        return text and json.loads(text)

    def _send(self, kind: str, **content: Any) -> None:
        message = self._session.msg(kind, {"comm_id": self._session.session, **content})
        with contextlib.suppress(WebSocketClosedError):  # the listener finds that out
            text = json.dumps(message | {"channel": "shell"}, default=json_default)
            self._socket.write_message(text).add_done_callback(lambda sent: sent.exception())

    async def _request(self, method: str, path: str, body: str | None, seconds: int = 0) -> bytes:
        options = {"request_timeout": seconds or _START_SECONDS, "follow_redirects": False}
        request = HTTPRequest(self._url + path, method, self._headers, body, **options)  # type: ignore[arg-type]
        return (await AsyncHTTPClient().fetch(request)).body


def _packed_code() -> bytes:
    """Return this package and cloudpickle as a zip in base64. The rest comes with ipykernel."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for package in (Path(__file__).parents[1], Path(cloudpickle.__file__).parent):
            for file in sorted(package.rglob("*.py")):
                entry = zipfile.ZipInfo(str(file.relative_to(package.parent)))  # with no time
                archive.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED)
    return base64.b64encode(buffer.getvalue())
