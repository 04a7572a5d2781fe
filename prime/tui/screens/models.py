"""`/model` picks the model of a session."""

from prime.app.local_controls import LocalControls
from prime.engine.process import INSTALL_HINT
from prime.models.selection import ModelAddress, offers, typed_address
from prime.tui.screens.picker import Choice, Picker

_NONE_FOUND = (
    "No model was found. Type one above; or set a provider's key, such as ANTHROPIC_API_KEY; "
    f"start a server, such as Ollama; or {INSTALL_HINT}."
)


class ModelScreen(Picker[ModelAddress]):
    """This screen offers the models found on this machine, and takes any that the user types."""

    keys = "enter picks and remembers it"
    placeholder = "Search, or type provider/name, name@URL or a server's URL"
    empty_message = "None that was found matches. Enter uses what you typed."

    def __init__(self, controls: LocalControls, session: str | None) -> None:
        current = controls.settings_in_use(session).model
        super().__init__(f"Pick a model in place of {current}" if current else "Pick a model")
        self._controls = controls
        self._session = session

    async def load(self) -> None:
        found = await offers(self._controls.settings(self._session))
        self.offer([Choice(address, address.name, where) for address, where in found])
        if not found:
            self.remark(_NONE_FOUND, "$text-warning")

    async def pick(self, value: ModelAddress | None) -> None:
        if not value and (typed := self.search.value.strip()):
            value = await typed_address(typed, self._controls.settings(self._session))
        await super().pick(value)
