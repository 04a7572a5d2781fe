"""A backend speaks to one kind of model: hosted, behind a server, or embedded."""

from collections.abc import AsyncGenerator
from typing import Protocol

from prime.core.events import Json, Report
from prime.models.adapter_servers import AdapterServer
from prime.models.base import ModelProfile, ModelRequest
from prime.models.http import Relay


class ModelBackend(Protocol):
    @property
    def host(self) -> AdapterServer | None:
        """Once it is connected, and if it can serve adapters."""

    async def connect(self, report: Report) -> ModelProfile:
        """Get ready, and say what the model can do. Asks the model itself nothing."""

    def stream(self, request: ModelRequest) -> AsyncGenerator[Json]:
        """Yield chunks in the shape of OpenAI's chat completions."""

    async def relay(self) -> Relay | None:
        """The way to it for requests that are in its own protocol already."""

    async def close(self) -> None: ...
