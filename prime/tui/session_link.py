"""The tie to one session. It is only read until the user sends something, and then it runs here."""

import asyncio
from collections import defaultdict
from collections.abc import Callable

from prime.agent.streaming_reply import StreamingReply
from prime.app.controls import SessionControls
from prime.core import events as e
from prime.core.errors import InUse, PrimeError

_RETRY_SECONDS = 0.5


class SessionLink:
    def __init__(
        self,
        controls: SessionControls,
        on_news: Callable[[e.Record | e.Live], None],
        on_failure: Callable[[str], None],
    ) -> None:
        self.controls, self._on_news, self._on_failure = controls, on_news, on_failure
        self.session: str | None = None
        self.agent: str | None = None  # that is looked at: the session, or one of its subagents
        # What is not in the log yet, by agent. Only sessions that run here have it.
        self.drafts: dict[str, StreamingReply] = defaultdict(StreamingReply)
        self.printed: dict[str, str] = {}
        self.download: e.Progress | None = None
        self._host: asyncio.Task[None] | None = None
        self.owned = False

    @property
    def hosting(self) -> bool:
        return bool(self._host and not self._host.done())

    def started(self) -> str:
        """The session, which is made when it is first needed."""
        if not self.session:
            self.session = self.agent = self.controls.create()
        return self.session

    def host(self) -> None:
        """See that some process acts on what was just posted."""
        if self.session and not self.hosting:
            self._host = asyncio.create_task(self._serve(self.session))

    async def release(self) -> None:
        """Stop the session if it runs here. Its variables are in its snapshot."""
        if self._host:
            self._host.cancel()
            await asyncio.wait([self._host])
        self._host = None

    async def move_to(self, session: str | None) -> None:
        await self.release()
        self.session = self.agent = session

    async def close(self) -> None:
        await self.release()
        self.controls.close()

    async def _serve(self, session: str) -> None:
        while True:
            try:
                async with self.controls.open(session, on_event=self._on_event) as opened:
                    self.owned = True
                    await opened.serve()
            except InUse:  # its holder reads the inbox, unless it ends first
                if not self.controls.has_unread(session):
                    return None
            except (PrimeError, OSError) as error:
                return self._on_failure(str(error))
            except Exception as error:  # noqa: BLE001 - the screen must outlive it, and say so
                return self._on_failure(f"A bug in Prime: {error!r}")
            finally:
                self.owned = False
            await asyncio.sleep(_RETRY_SECONDS)

    def _on_event(self, news: e.Record | e.Live) -> None:
        match news.event if isinstance(news, e.Record) else news:
            case e.Delta() as delta:
                self.drafts[news.session].feed(delta)
            case e.Printed(text):
                self.printed[news.session] = text
            case e.Progress(done, total) as progress:
                self.download = progress if done < total else None
            case e.Replied() | e.Notice() | e.TurnEnded():  # a notice tells of a retry
                self.drafts.pop(news.session, None)
                self.download = None
            case e.CellFinished() | e.UserCellFinished():
                self.printed.pop(news.session, None)
        self._on_news(news)
