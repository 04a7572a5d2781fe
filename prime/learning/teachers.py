"""The models that judge and write, under learning's own budget."""

from typing import Any, Literal

from msgspec.structs import replace

from prime.agent.cells import split_thought
from prime.core.events import Json, Report
from prime.learning.library import Library
from prime.models.base import Declined, Overflow, Request
from prime.models.choice import Address, choose
from prime.models.model import Model

Purpose = Literal["judge", "hint", "skill"]

_REPLY_TOKENS = 4000  # with room for reasoning
_RETRIES = 2


class Teachers:
    def __init__(self, library: Library, report: Report = lambda _: None) -> None:
        self._settings, self._lessons = library.settings, library.store.lessons
        self._cache, self._report = library.home.cache, report
        self._models: dict[str | None, Model] = {}

    async def model(self, name: str | None = None) -> Model:
        """By default the session's own."""
        if name not in self._models:
            own, _ = await choose(self._settings)
            address = Address.parse(name) if name else own
            if name and "@" not in name:
                address = own.beside(name)
            window = self._settings.context_window if address == own else None
            settings = replace(
                self._settings, context_window=window, max_reply_tokens=_REPLY_TOKENS
            )
            self._models[name] = Model(address, settings, self._cache)
        await self._models[name].connect(self._report)
        return self._models[name]

    def budget_left(self) -> tuple[int, float]:
        """Today's tokens and USD."""
        tokens, cost = self._lessons.spent_today()
        return self._settings.learn_tokens - tokens, self._settings.learn_cost - cost

    def can_spend(self) -> bool:
        return min(self.budget_left()) > 0

    async def ask(self, purpose: Purpose, program: str, session: str, **inputs: str) -> Any:
        """None where no capable model can answer. An outage raises, and the work waits."""
        if not self.can_spend():
            return None
        try:
            model = await self.model(getattr(self._settings, f"{purpose}_model"))
            if model.profile.small:
                return None
            from prime.learning.programs import predict

            async def complete(messages: list[Json]) -> str:
                request = Request(messages, [], model.sampling, session, "side")
                completion = await model.complete(
                    request, lambda _: None, min(self._settings.retries, _RETRIES)
                )
                self._lessons.spend(session, model.spent(request, completion, purpose))
                return split_thought(completion.text)[1]

            return await predict(program, complete, **inputs)
        except (Overflow, Declined):
            return None

    async def aclose(self) -> None:
        for model in self._models.values():
            await model.close()
