"""The way that every event takes: into the log first, and then to all who read it."""

from msgspec.structs import replace

from prime.agent.history import MessageHistory, effective
from prime.agent.state import AgentState
from prime.core.events import Event, Listener, Live, Notice, Record, UserCell
from prime.core.masking import Secrets
from prime.store.inbox import Kind
from prime.store.log import SessionLog


class Recorder:
    def __init__(self, log: SessionLog, secrets: Secrets, listener: Listener) -> None:
        self.secrets = secrets
        log.mask = secrets.masked
        self.session, self.log, self._listener = log.session, log, listener
        self.messages, self.state = MessageHistory(), AgentState()
        for record in effective(log.read()):
            self._apply(record.event)

    def record(self, *events: Event) -> None:
        self._publish(self.log.append(*events))

    def report(self, news: Notice | Live) -> None:
        if isinstance(news, Notice):
            self.record(news)
        else:
            self._listener(replace(self.secrets.masked(news), session=self.session))

    def take_mail(self, *kinds: Kind) -> UserCell | None:
        """Returns the cell that it stopped at, which is to be run before the rest is taken."""
        taken, cell = self.log.take_mail(*kinds)
        self._publish(taken)
        return cell

    def _publish(self, records: list[Record]) -> None:
        for record in records:
            self._apply(record.event)
        for record in records:
            self._listener(record)

    def _apply(self, event: Event) -> None:
        self.messages.apply(event)
        self.state.apply(event)
