"""Get the next reply from the first model that will give one."""

from collections.abc import Sequence

from prime.agent.cells import read_reply
from prime.agent.journal import Journal
from prime.agent.prompts import Briefing
from prime.core.events import Notice
from prime.models.base import Declined, ModelError, Outage, Overflow, Request, ToolsUnsupported
from prime.models.model import Model

_RETRIES_BEFORE_FALLBACK = 2


class Replies:
    """For one turn: a model that failed is given another chance at the next."""

    def __init__(self, models: Sequence[Model], briefing: Briefing, journal: Journal) -> None:
        self._models, self._briefing, self._journal = list(models), briefing, journal

    @property
    def model(self) -> Model:
        return self._models[0]

    async def record_next(self) -> None:
        while True:
            name = self.model.name
            try:
                return await self._ask(self.model)
            except ToolsUnsupported as error:
                if not self._journal.messages.configured.tools:
                    raise ModelError(f"{name}: {error}") from error
                self.model.forgo_tools()
                self._journal.record(Notice(f"{name} takes no tools, so cells are fenced blocks."))
            except (Outage, Declined) as error:
                if len(self._models) == 1:
                    remedy = "Resume later, or name another model with --model or fallback_models."
                    raise ModelError(f"{name}: {error}. {remedy}") from error
                del self._models[0]
                self._journal.record(Notice(f"{name}: {error}. Falling back to {self.model.name}."))
            except Overflow as error:
                remedy = "Resume with a model that has a larger window, or start a new session."
                raise ModelError(f"{name}: {error}. {remedy}") from error

    async def _ask(self, model: Model) -> None:
        journal, retries = self._journal, self._briefing.settings.retries
        profile = await model.connect(journal.report)
        configured = self._briefing.configure(model.name, profile, model.sampling)
        if configured != journal.messages.configured:
            journal.record(configured)
        request = Request(
            journal.messages.all(), configured.tools, configured.sampling, journal.session
        )
        if len(self._models) > 1:
            retries = min(retries, _RETRIES_BEFORE_FALLBACK)
        completion = await model.complete(request, journal.report, retries)
        spent = model.spent(request, completion, "step")
        if completion.refusal:
            journal.record(spent)
            raise Declined(f"It refused: {completion.refusal.rstrip('.')}")
        # A server may take tools and never use them, so fences run until it has made a call.
        native = profile.tools or (profile.tools is None and journal.messages.has_calls)
        journal.record(read_reply(model.name, completion, fences_run=not native), spent)
