"""A model by name: the right backend, with retries, a watch for stalls, and its costs."""

import asyncio
import contextlib
import itertools
import math
import random
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import msgspec

from prime.core.adapters import Adapter, read_adapter
from prime.core.errors import PrimeError
from prime.core.events import Delta, Json, Notice, Report, Sampled, Spent
from prime.core.home import Home
from prime.core.pictures import pictures_in
from prime.core.settings import Settings
from prime.models.adapter_servers import AdapterServer
from prime.models.backend import ModelBackend
from prime.models.base import (
    FieldRefused,
    ModelError,
    ModelProfile,
    ModelRequest,
    Outage,
    PicturesUnsupported,
    Price,
    Stalled,
)
from prime.models.chunks import MAX_CHARACTERS, Completion
from prime.models.embedded import EmbeddedBackend
from prime.models.hosted import HostedBackend
from prime.models.http import Endpoint, Relay
from prime.models.openai_compatible import OpenAiCompatibleBackend
from prime.models.selection import ModelAddress
from prime_trainer.episodes import common_start

T = TypeVar("T")

LONGEST_WAIT = 600  # seconds that a Retry-After may ask for
MOST_MENDED = 4  # refusals of one request
ESTIMATE_MARGIN = 4 / 3  # on the estimate of a request's tokens
_THINKING_SECONDS = 3600  # for which pings alone keep a stream alive
_PICTURE_TOKENS = 1500
_CONNECT_RETRIES = 3  # a server that never answered is more likely mistyped than busy
_SMALL = (
    "is a small model, only good for a try-out: expect wrong answers. "
    "For real work, set a provider's key or start a local server."
)


class Model:
    def __init__(self, address: ModelAddress, settings: Settings, home: Home) -> None:
        self.name, self._settings, self._home = address.name, settings, home
        self.adapter: Adapter | None = None  # that it has taken on
        self._backend = _backend(address, settings, home.cache)
        self._profile: ModelProfile | None = None
        self._connecting = asyncio.Lock()
        self._renamed: dict[str, str | None] = {}  # the fields that its server has refused
        self._doubted = ""  # the error that was put down to a picture

    @property
    def sampling(self) -> Json:
        chosen = {
            "temperature": self._settings.temperature,
            "max_tokens": self._settings.max_reply_tokens,
            "reasoning_effort": self._settings.reasoning_effort,
        }
        return {name: value for name, value in chosen.items() if value is not None}

    async def connect(self, report: Report) -> ModelProfile:
        async with self._connecting:
            if self._profile is None:
                retries = min(self._settings.retries, _CONNECT_RETRIES)
                found = await self._retry(lambda: self._backend.connect(report), retries, report)
                if self._settings.adapter:
                    await self._adopt_or_warn(self._settings.adapter, found, report)
                self._profile = self._overruled(found)
                if self._profile.small:
                    report(Notice(f"{self.name} {_SMALL}"))
        return self._profile

    @property
    def profile(self) -> ModelProfile:
        return self._profile or ModelProfile()

    @property
    def host(self) -> AdapterServer | None:
        return self._backend.host

    @property
    def price(self) -> Price | None:
        """Return the price that limits go by. A model that this machine runs costs nothing."""
        return self.profile.price or (Price(0, 0, 0) if self.host and self.host.is_here else None)

    async def adopt(self, key: str, revision: str = "") -> None:
        adapter = read_adapter(folder := self._home.adapter_folder(key))
        if adapter.model != self.name or not self.host:
            raise ModelError(f"It is for {adapter.model}, as that was served when it was trained.")
        if adapter.audience not in (None, self._settings.audience):
            raise ModelError("It is another person's own.")
        if revision not in ("", adapter.revision):
            raise ModelError("The model's weights have changed since. Train a new adapter.")
        await self.host.adopt(adapter, folder)
        self.adapter = adapter

    def narrow(self, window: int) -> None:
        self._profile = replace(self.profile, window=min(window, self.profile.window or window))

    def forgo_tools(self) -> None:
        self._profile = replace(self.profile, tools=False)

    async def complete(
        self,
        request: ModelRequest,
        report: Report,
        retries: int,
        on_broken: Callable[[Completion], None] = lambda _: None,
    ) -> Completion:
        """`on_broken` gets each reply that began and did not end, as that is paid for too."""

        async def attempt() -> Completion:
            completion = Completion()
            try:
                return await self._stream(request, report, completion)
            except (ModelError, asyncio.CancelledError):
                if completion.size or completion.usage:
                    on_broken(completion)
                raise

        for mended in itertools.count():
            try:
                return await self._retry(attempt, retries, report)
            except ModelError as error:
                if mended == MOST_MENDED or not await self.recovers(error, report):
                    self._doubt_vision(request, error)
                    raise
        raise AssertionError("unreachable")

    async def recovers(self, error: ModelError, report: Report) -> bool:
        """Mend the cause of a refusal if that can be done, and say whether to try again."""
        if isinstance(error, FieldRefused):
            if error.field not in self._renamed and not error.instead:
                report(Notice(f"{self.name} gets no {error.field}, after {error}."))
            self._renamed[error.field] = error.instead
            return True
        # A server that was started again has lost the adapter.
        if not (self.adapter and self.adapter.served_name in str(error)):
            return False
        await self.adopt(self.adapter.id)
        return True

    def chunks(self, request: ModelRequest) -> AsyncGenerator[Json]:
        """As they come, for a client that does its own retrying."""
        return self._backend.stream(self.adapted(request))

    def adapted(self, request: ModelRequest) -> ModelRequest:
        return replace(request, renamed=self._renamed)

    def fitted(self, request: ModelRequest) -> ModelRequest:
        """Lower a cap on the reply that the model cannot reach, as servers refuse such a one."""
        profile, asked = self.profile, request.sampling.get("max_tokens")
        if not isinstance(asked, int):
            return request
        cap = min(asked, profile.longest_reply or asked)
        if (window := profile.window) and (self.host or not profile.longest_reply):
            room = window - math.ceil(estimate(request) * ESTIMATE_MARGIN)
            # Well short of the room, which is only estimated.
            cap = cap if cap <= room else min(cap, window // 4, max(room, window // 16))
        return replace(request, sampling=request.sampling | {"max_tokens": cap})

    async def relay(self) -> Relay | None:
        return await self._backend.relay()

    def sample(
        self, request: ModelRequest, completion: Completion, earlier: list[int]
    ) -> Sampled | None:
        """`earlier` are the tokens of the session's last sample, with its prompt."""
        if not (completion.has_tokens and self.host):
            return None
        shared = common_start(earlier, completion.prompt_ids)
        return Sampled(
            shared,
            completion.prompt_ids[shared:],
            completion.ids,
            [round(each, 4) for each in completion.logprobs],
            request.sampling.get("temperature", completion.temperature),
            self.host.tempered,
            self.profile.revision,
        )

    def spent(self, request: ModelRequest, completion: Completion, purpose: str) -> Spent:
        usage = completion.usage
        read = usage.get("prompt_tokens") or estimate(request)
        written = usage.get("completion_tokens") or completion.size // 4
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        cost = None if self.name in self._settings.prices else usage.get("cost")
        if cost is None and (price := self.profile.price):
            cost = (read - cached) * price.input + cached * price.cached + written * price.output
            cost += (usage.get("cache_creation_input_tokens") or 0) * price.surcharge
        estimated = not usage.get("prompt_tokens")
        return Spent(self.name, purpose, read, written, cached, cost, estimated)

    async def close(self) -> None:
        await self._backend.close()

    def _doubt_vision(self, request: ModelRequest, error: ModelError) -> None:
        """Servers word this in many ways. If the cause was another, it comes up again."""
        doubtful = type(error) is ModelError and not self.profile.vision
        if doubtful and any(map(pictures_in, request.messages)):
            self._profile = replace(self.profile, vision=False)
            self._doubted = str(error)
            raise PicturesUnsupported(str(error)) from error
        if str(error) == self._doubted:
            self._profile = replace(self.profile, vision=self._settings.vision)

    async def _adopt_or_warn(self, key: str, profile: ModelProfile, report: Report) -> None:
        try:
            await self._retry(lambda: self.adopt(key, profile.revision), _CONNECT_RETRIES, report)
        except PrimeError as error:
            if self._settings.model in (None, self.name):  # and not a fallback, or a subagent's
                report(Notice(f"{self.name} runs without the adapter {key}. {error}"))

    async def _stream(
        self, request: ModelRequest, report: Report, completion: Completion
    ) -> Completion:
        request = replace(request, patience=self._settings.stall_timeout)
        patience = max(self._settings.stall_timeout, _THINKING_SECONDS)
        try:
            async with (
                asyncio.timeout(patience) as stall,
                contextlib.aclosing(self.chunks(request)) as chunks,
            ):
                async for chunk in chunks:
                    stall.reschedule(asyncio.get_running_loop().time() + patience)
                    for delta in parsed(completion, chunk):
                        report(delta)
                    if completion.size > MAX_CHARACTERS:
                        completion.finish = "length"
                        break
        except TimeoutError:
            if completion.finish is None:
                raise Stalled(patience) from None
        except Outage:
            if completion.finish is None:  # else only the token counts were lost
                raise
        if completion.finish is None:
            raise Outage("The stream ended before the reply did")
        completion.close()
        return completion

    async def _retry(self, attempt: Callable[[], Awaitable[T]], retries: int, report: Report) -> T:
        for number in itertools.count(1):
            try:
                return await attempt()
            except Outage as outage:
                backoff = min(2 ** min(number - 1, 6), 60) * random.uniform(0.75, 1)
                wait = backoff if outage.retry_after is None else outage.retry_after
                if wait > LONGEST_WAIT:
                    raise Outage(f"{outage}. It asks for a wait of {wait:.0f} s") from outage
                if number > retries:
                    raise
                report(Notice(f"{outage}. Retry {number} of {retries} in {wait:.1f} s."))
            await asyncio.sleep(wait)
        raise AssertionError("unreachable")

    def _overruled(self, profile: ModelProfile) -> ModelProfile:
        """The profile, with what the user has set."""
        settings = self._settings
        if settings.context_window:
            profile = replace(profile, window=settings.context_window)
        if settings.vision is not None and not isinstance(self._backend, EmbeddedBackend):
            profile = replace(profile, vision=settings.vision)
        if settings.cell_format != "auto":
            profile = replace(profile, tools=settings.cell_format == "tool")
        elif profile.small:
            profile = replace(profile, tools=False)
        if per_million := settings.prices.get(self.name):
            read, written = (price / 1e6 for price in per_million)
            profile = replace(profile, price=Price(read, written, read))
        return profile


def estimate(request: ModelRequest) -> int:
    pictures = [each for message in request.messages for each in pictures_in(message)]
    size = len(msgspec.json.encode(request.body)) - sum(map(len, pictures))
    return size // 4 + _PICTURE_TOKENS * len(pictures)


def parsed(completion: Completion, chunk: Json) -> list[Delta]:
    try:
        return list(completion.feed(chunk))
    except (TypeError, AttributeError, LookupError):
        raise Outage(f"The stream held a chunk of the wrong shape: {str(chunk)[:100]}") from None


def _backend(address: ModelAddress, settings: Settings, cache: Path) -> ModelBackend:
    if address.provider == "local":
        return EmbeddedBackend(address.name.removeprefix("local/"), cache)
    if not address.served_at:
        return HostedBackend(address)
    endpoint = Endpoint(address.served_at, address.key)
    return OpenAiCompatibleBackend(endpoint, address.served_name, settings.context_window)
