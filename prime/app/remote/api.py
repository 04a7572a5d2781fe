"""Call the HTTP API of a `prime serve`, and raise its failures as Prime's own errors."""

import asyncio
import base64
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, TypeVar
from urllib.parse import quote

import httpx2
import msgspec

from prime.app.log_reader import Glance
from prime.core import events as e
from prime.core.api_keys import key_in
from prime.core.errors import PrimeError, UsageError
from prime.models.http import LOOPBACK
from prime.store.store import SessionInfo

T = TypeVar("T")

PATIENCE_SECONDS = 60  # to wait for a server that is being restarted
_EVENT_BYTES = 256 * 1024**2
_TRY_AGAIN_STATUSES = 429, 502, 503


class _Unreachable(PrimeError):
    """The server gave no usable answer, but may do so later."""


class ServerApi:
    """This class is a connection to one server, with the token in `PRIME_TOKEN`."""

    def __init__(self, url: str) -> None:
        if not (token := key_in("PRIME_TOKEN")):
            raise UsageError("A server needs your token. Set PRIME_TOKEN.")
        self._url = httpx2.URL(url.rstrip("/").removesuffix("/v1") + "/v1/")
        self._options: e.Json = {
            "base_url": self._url,
            "headers": {"Authorization": f"Bearer {token}"},
            "timeout": 60,
            "verify": self._url.scheme == "https",  # loading certificates takes 50 ms
            "trust_env": self._url.host not in LOOPBACK,
        }
        self._http = httpx2.Client(**self._options)

    def call(self, method: str, path: str, kind: type[T], **more: Any) -> T:
        """Send a request to a path below /v1, and decode the answer as `kind`."""
        if "json" in more:  # It is encoded here, as a file's name may hold a lone surrogate.
            more["content"] = json.dumps(more.pop("json"))
            more["headers"] = {"Content-Type": "application/json"}
        with self._translating_errors():
            response = self._checked(self._http.request(method, path, **more))
            return msgspec.json.decode(response.content or b"null", type=kind)

    def info(self, session: str) -> SessionInfo:
        return self.call("GET", session_path(session), SessionInfo)

    def view(self, agent: str) -> Glance:
        return self.call("GET", session_path(agent, "overview"), Glance)

    def post(self, session: str, route: str, **body: object) -> None:
        """Post to one of a session's routes, which answer with nothing."""
        self.call("POST", session_path(session, route), type(None), json=body)

    def send(
        self, session: str, text: str, *, queue: bool, pictures: Sequence[bytes], typed: str | None
    ) -> None:
        attached = [base64.b64encode(each).decode() for each in pictures]
        self.post(session, "messages", text=text, queue=queue, pictures=attached, typed=typed)

    def interrupt(self, agent: str) -> None:
        """Interrupt a session or a subagent, if it is still running."""
        with contextlib.suppress(UsageError):  # It has just ended.
            self.post(agent, "interrupt")

    def log(self, session: str, after: int = 0, **more: Any) -> list[e.Record]:
        """Return a page of a session's log, after that event's number."""
        lines = self.call(
            "GET", f"sessions/{session}/log", list[e.Json], params={"after": after, **more}
        )
        return list(map(_record, lines))

    async def follow(
        self,
        session: str,
        after: int,
        on_lost: Callable[[str], None],
        on_reconnected: Callable[[], None],
    ) -> AsyncIterator[e.Record | e.Live]:
        """Yield a session's events for ever. A stream that breaks is taken up where it was."""
        last_contact = time.monotonic()
        is_lost = False
        async with httpx2.AsyncClient(**self._options) as http:
            while True:
                try:
                    with self._translating_errors():
                        path = f"sessions/{session}/events?after={after}"
                        async with http.stream("GET", path) as response:
                            if not response.is_success:
                                await response.aread()
                                self._checked(response)
                            if is_lost:
                                on_reconnected()
                                is_lost = False
                            try:
                                async for event in httpx2.EventSource(response, _EVENT_BYTES):
                                    if "number" not in (line := json.loads(event.data)):
                                        yield msgspec.convert(line, e.Live)
                                        continue
                                    after = line["number"]
                                    yield _record(line)
                            finally:
                                last_contact = time.monotonic()
                except _Unreachable as error:
                    if time.monotonic() - last_contact > PATIENCE_SECONDS:
                        raise
                    if not is_lost:
                        on_lost(str(error))
                is_lost = True
                await asyncio.sleep(1)

    def close(self) -> None:
        self._http.close()

    def _checked(self, response: httpx2.Response) -> httpx2.Response:
        if response.is_success:
            return response
        message = f"It answered with HTTP {response.status_code}. Is it a `prime serve`?"
        with contextlib.suppress(ValueError, LookupError, TypeError):
            message = response.json()["error"]["message"]
        if response.status_code == 401:
            message = "The server refused your token. Check PRIME_TOKEN."
        if response.status_code in _TRY_AGAIN_STATUSES:
            raise _Unreachable(message)
        raise UsageError(message)

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx2.RequestError, msgspec.DecodeError) as error:
            cause = str(error) or type(error).__name__
            raise _Unreachable(
                f"No Prime answers at {self._url.netloc.decode()}: {cause}. Check --server."
            ) from error


def _record(line: e.Json) -> e.Record:
    event = msgspec.convert(line, e.Event, str_keys=True)
    return e.Record(line["session"], line["number"], line["time"], event)


def session_path(session: str, route: str = "") -> str:
    """Return the path of a session, or of one of its routes, below /v1."""
    return f"sessions/{quote(session, safe='')}/{route}".rstrip("/")
