"""Every event goes into the log first, and then to all who read it."""

from msgspec.structs import replace

from prime.agent.history import MessageHistory, effective
from prime.agent.state import AgentState
from prime.core.events import Event, Listener, Live, Notice, Record, UserCell
from prime.core.masking import Secrets
from prime.store.inbox import Kind
from prime.store.log import SessionLog


class Recorder:
    """The recorder stores an agent's events, and keeps its messages and state up to date."""

    def __init__(self, log: SessionLog, secrets: Secrets, listener: Listener) -> None:
        self.secrets = secrets
        log.mask = secrets.masked
        self.session = log.session
        self.log = log
        self._listener = listener
        self.messages = MessageHistory()
        self.state = AgentState()
        for record in effective(log.read()):
            self._apply(record.event)

    def record(self, *events: Event) -> None:
        """Store events with their secrets masked, apply them, and pass them to the listener."""
        self._publish(self.log.append(*events))

    def report(self, update: Notice | Live) -> None:
        """Record a notice, or pass a live update to the listener without storing it."""
        if isinstance(update, Notice):
            self.record(update)
        else:
            self._listener(replace(self.secrets.masked(update), session=self.session))

    def take_mail(self, *kinds: Kind) -> UserCell | None:
        """Move the inbox's items of these kinds into the log, up to the first cell.

        Return that cell, which is to be run before the rest is taken.
        """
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
