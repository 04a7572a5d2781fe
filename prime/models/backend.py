"""A backend connects to one kind of model: hosted, behind a server, or embedded."""

from collections.abc import AsyncGenerator
from typing import Protocol

from prime.core.events import Json, Report
from prime.models.adapter_servers import AdapterServer
from prime.models.base import ModelProfile, ModelRequest
from prime.models.http import Relay


class ModelBackend(Protocol):
    """A backend streams a model's replies. Retries and costs are left to `Model`."""

    @property
    def host(self) -> AdapterServer | None:
        """Return the model's server, once it is connected and if it can serve adapters."""

    async def connect(self, report: Report) -> ModelProfile:
        """Get ready for requests, and return what the model can do."""

    def stream(self, request: ModelRequest) -> AsyncGenerator[Json]:
        """Yield chunks in the shape of OpenAI's chat completions."""

    async def relay(self) -> Relay | None:
        """Return where to forward requests that are in the model's own protocol, if anywhere."""

    async def close(self) -> None: ...
