"""Get a reply from the first model that will give one."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from prime.agent.cell_parsing import read_reply, split_thought
from prime.agent.config import AgentConfig
from prime.agent.recorder import Recorder
from prime.agent.spending_limits import SpendingMeter
from prime.core.events import Asked, Live, Notice, Replied, Report, Sampled, Spent
from prime.models.base import (
    Declined,
    ModelError,
    ModelRequest,
    Outage,
    PicturesUnsupported,
    SignatureRefused,
    ToolsUnsupported,
)
from prime.models.chunks import Completion
from prime.models.model import Model

T = TypeVar("T")
Step = tuple[Replied, Spent, Sampled | None]

OUTWAIT_SECONDS = 60
_RETRIES_BEFORE_FALLBACK = 2


class ModelRequests:
    def __init__(
        self,
        models: Callable[[], Sequence[Model]],
        meter: SpendingMeter,
        config: AgentConfig,
        recorder: Recorder,
    ) -> None:
        """`models` gives the chosen one and its fallbacks. The user may choose again."""
        self._chosen, self._config, self._recorder = models, config, recorder
        self._meter = meter
        self._models = models()
        self._first = 0  # the models before this one have failed in this turn
        self._tokens: list[int] = []  # of the last sample, with its prompt

    @property
    def model(self) -> Model:
        return self._models[self._first]

    def reset(self) -> None:
        self._models, self._first = self._chosen(), 0

    async def step(
        self, make_room: Callable[[Model], Awaitable[None]], held: contextlib.ExitStack
    ) -> Step:
        """Return the agent's next reply, for the caller to record before it closes `held`."""
        recorder = self._recorder
        if self._chosen() != self._models:
            self.reset()

        async def attempt(model: Model, *, is_signed: bool = True) -> Step:
            profile = await model.connect(recorder.report)
            configured = self._config.configure(model.name, profile, model.sampling)
            configured = replace(configured, adapter=model.adapter and model.adapter.id)
            configured = recorder.secrets.masked(configured)
            if configured != recorder.messages.configured:
                recorder.record(configured)
            await make_room(model)
            messages = recorder.messages.all()
            request = ModelRequest(
                messages, configured.tools, configured.sampling, recorder.session
            )
            request = dataclasses.replace(request, wants_ids=self._config.settings.learn != "off")
            try:
                completion, spent = await self._complete(
                    model, request, "step", recorder.report, held
                )
            except ToolsUnsupported:
                if not configured.tools:
                    raise
                model.forgo_tools()
                recorder.record(Notice(f"{model.name} takes no tools, so cells are fenced blocks."))
                return await attempt(model)
            except SignatureRefused as error:
                if not is_signed:
                    raise
                notice = Notice(
                    f"{model.name} goes on without its earlier reasoning, after {error}"
                )
                recorder.record(notice, configured)
                return await attempt(model, is_signed=False)
            except PicturesUnsupported as error:
                recorder.record(Notice(f"{model.name} gets no more pictures, after {error}"))
                return await attempt(model)
            # A server may take tools and never use them. Until it has, a closing block runs too.
            unproven = profile.tools is None and not recorder.messages.has_calls
            closes = completion.text.rstrip().endswith("```") or completion.finish == "length"
            fences_run = profile.tools is False or (unproven and closes)
            reply = read_reply(model.name, completion, fences_run=fences_run)
            return (
                replace(reply, step=recorder.state.steps + 1),
                spent,
                # The ids that stand for a picture are nothing without its pixels.
                None
                if recorder.messages.has_pictures
                else self._sample(model, request, completion),
            )

        while True:
            try:
                self._first, answer = await self._first_to_serve(attempt, self._models, self._first)
                return answer
            except Outage as outage:
                if not self._config.settings.outwait:
                    raise
                cause = outage.__cause__
                recorder.record(Notice(f"{cause}. Trying again in {OUTWAIT_SECONDS} s."))
            await asyncio.sleep(OUTWAIT_SECONDS)
            self.reset()

    async def aside(
        self,
        prompt: str,
        purpose: str,
        model: Model | None = None,
        place: tuple[str, int, int] | None = None,
    ) -> str:
        """One prompt, apart from the conversation."""

        def quietly(news: Notice | Live) -> None:
            if isinstance(news, Notice):
                self._recorder.record(news)

        async def attempt(model: Model) -> str:
            await model.connect(self._recorder.report)
            messages = [{"role": "user", "content": self._recorder.secrets.mask(prompt)}]
            request = ModelRequest(messages, [], model.sampling, self._recorder.session, "side")
            with contextlib.ExitStack() as held:
                completion, spent = await self._complete(model, request, purpose, quietly, held)
                text = split_thought(completion.text)[1]
                self._recorder.record(Asked(purpose, prompt, text, place), spent)
            return text

        return (
            await self._first_to_serve(attempt, [model] if model else self._models[self._first :])
        )[1]

    def _sample(
        self, model: Model, request: ModelRequest, completion: Completion
    ) -> Sampled | None:
        if sample := model.sample(request, completion, self._tokens):
            self._tokens = completion.prompt_ids + completion.ids
        return sample

    async def _first_to_serve(
        self, attempt: Callable[[Model], Awaitable[T]], models: Sequence[Model], first: int = 0
    ) -> tuple[int, T]:
        try:
            return first, await attempt(models[first])
        except (Outage, Declined) as error:
            failure = f"{models[first].name}: {error}."
            if first + 1 == len(models):
                remedy = "Resume later, or name another model with --model or fallback_models."
                kind = Outage if isinstance(error, Outage) else ModelError
                raise kind(f"{failure} {remedy}") from error
            self._recorder.record(Notice(f"{failure} Falling back to {models[first + 1].name}."))
        return await self._first_to_serve(attempt, models, first + 1)

    async def _complete(
        self,
        model: Model,
        request: ModelRequest,
        purpose: str,
        report: Report,
        held: contextlib.ExitStack,
    ) -> tuple[Completion, Spent]:
        retries = self._config.settings.retries
        if model in self._models[:-1]:
            retries = min(retries, _RETRIES_BEFORE_FALLBACK)

        def pay_for(broken: Completion) -> None:
            self._recorder.record(model.spent(request, broken, purpose))
            if not (task := asyncio.current_task()) or not task.cancelling():
                self._meter.require_covered()

        with contextlib.ExitStack() as attempt:
            request = await self._meter.admit(model, model.fitted(request), attempt)
            completion = await model.complete(request, report, retries, pay_for)
            spent = model.spent(request, completion, purpose)
            if completion.refusal:
                self._recorder.record(spent)
                raise Declined(f"It refused: {completion.refusal.rstrip('.')}")
            held.push(attempt.pop_all())
        return completion, spent
