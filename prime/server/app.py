"""This module builds the web application, with its error handlers and OpenAPI description."""

import logging
from collections.abc import Iterable
from importlib.metadata import version

import prometheus_client
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from prime.core.errors import PrimeError, StoreError
from prime.core.events import Json
from prime.server.errors import LOG_IS_DOWN, failure, status_of
from prime.server.schemas import SCHEMAS
from prime.server.service import Service

MAX_BYTES = 64 * 1024**2
_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


class _DescribedApp(FastAPI):
    def openapi(self) -> Json:
        description = super().openapi()
        description["components"]["schemas"] |= SCHEMAS
        description["components"]["securitySchemes"] = _SECURITY_SCHEMES
        description["security"] = [{name: []} for name in _SECURITY_SCHEMES]
        return description


def application(service: Service, routers: Iterable[APIRouter]) -> FastAPI:
    """Build the application from the routers, adding /healthz and /metrics."""
    app = _DescribedApp(
        title="Prime",
        version=version("prime-harness"),
        docs_url=None,  # these pages would load scripts from the web
        redoc_url=None,
        max_body_size=MAX_BYTES,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for router in routers:
        app.include_router(router)

    @app.get("/healthz", tags=["server"], openapi_extra={"security": []})
    def health() -> dict[str, str]:
        """503 if the log cannot be read."""
        service.store.changes.generation()
        return {"status": "ok"}

    @app.get("/metrics", tags=["server"], response_class=Response)
    def metrics() -> Response:
        """For Prometheus."""
        kind = prometheus_client.CONTENT_TYPE_LATEST
        return Response(prometheus_client.generate_latest(), media_type=kind)

    for kind in (PrimeError, HTTPException, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(kind, _error_response)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        faults = (
            f"{'.'.join(map(str, each['loc']))}: {each['msg']}." for each in error.errors()[:5]
        )
        return failure(422, " ".join(faults))
    if isinstance(error, HTTPException):
        return failure(error.status_code, f"{error.detail}. /openapi.json describes the API.")
    if isinstance(error, StoreError):
        logging.getLogger(__name__).warning(error)
        return failure(503, LOG_IS_DOWN)
    return failure(status_of(error), str(error))
