"""This module turns Prime's errors into HTTP statuses and responses."""

from starlette.responses import JSONResponse

from prime.agent.spending_limits import OverBudget
from prime.core.errors import Forbidden, InUse, Missing, PrimeError, UsageError
from prime.models.base import ModelError, Overflow
from prime.server.proxy import anthropic


class BudgetExhausted(PrimeError):
    """A budget has run out."""


LOG_IS_DOWN = "Prime's log cannot be read. Try again, or tell its operator."
_STATUSES: dict[type, int] = {
    Missing: 404,
    Forbidden: 403,
    InUse: 409,
    UsageError: 400,
    Overflow: 400,
    BudgetExhausted: 429,
    OverBudget: 429,
    ModelError: 502,
}


def status_of(error: Exception) -> int:
    if isinstance(error, ModelError) and error.refusal:
        return error.refusal.status
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 503)


def failure(status: int, message: str, **headers: str) -> JSONResponse:
    """Return an error response in Anthropic's shape, which OpenAI's clients read too."""
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return JSONResponse(
        anthropic.error(status, message.encode(errors="replace").decode()), status, named
    )
