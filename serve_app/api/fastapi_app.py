"""Builds the FastAPI application, which serves all but runs: health, metrics, the console and the control API."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from cluster.common.errors import Invalid, Refusal, Unavailable
from serve_app.api import openapi
from serve_app.api.control import (
    audit,
    bookings,
    configuration,
    earnings,
    feeds,
    fleet,
    hosts,
    imports,
    invoices,
    litellm,
    members,
    rentals,
    reports,
    requests,
    scrape,
    tenants,
    waitlist,
    workspaces,
)
from serve_app.api.control.dependencies import NodeFinder, TheGateway
from serve_app.api.protocol import ApiProtocol
from serve_app.api.registry import PROTOCOLS
from serve_app.api.sign_in import routes as sign_in
from serve_app.api.sign_in.oidc import IdentityProvider
from serve_app.common.errors import error_response, invalid_field, invalid_json, unexpected
from serve_app.console import routes as console
from serve_app.gateway.gateway import Gateway


def build_api(
    gateway: Gateway, nodes: NodeFinder | None, protocols: Mapping[type[ApiProtocol], ApiProtocol]
) -> FastAPI:
    # There are no documentation pages, since they load their scripts from another host.
    api = FastAPI(title="Slotbook", version=version("slotbook"), docs_url=None, redoc_url=None)
    api.state.gateway, api.state.nodes, api.state.protocols = gateway, nodes, protocols
    api.state.identity_provider, api.state.report_turns = IdentityProvider(), {}
    api.get("/healthz")(healthz)
    api.get("/readyz")(readyz)
    for router in (scrape.router, console.router, sign_in.router, *(p.router for p in PROTOCOLS)):
        api.include_router(router)
    of_tenants = (tenants, members, imports, litellm, feeds, bookings, waitlist, workspaces, reports, requests)
    for part in (*of_tenants, invoices, audit, configuration, fleet, hosts, earnings, rentals):
        api.include_router(part.router, prefix="/api/v1")
    for kind in (Refusal, RequestValidationError, HTTPException, Exception):
        api.add_exception_handler(kind, _answer_error)
    openapi.complete(api)
    return api


async def healthz() -> dict[str, str]:
    return {"status": "ok"}


async def readyz(gateway: TheGateway) -> dict[str, str]:
    if not gateway.is_ready:
        raise Unavailable(
            "not_ready", "Slotbook is starting or stopping, or this gateway has failed or lost the ledger."
        )
    return {"status": "ready"}


async def _answer_error(request: Request, error: Exception) -> Response:
    """Answers with a refusal in Slotbook's own form, whoever raised the error."""
    if isinstance(error, HTTPException):
        # Starlette raises this for a path or method that has no route, and FastAPI for a body that it cannot read.
        code = {404: "unknown_route", 405: "method_not_allowed"}.get(error.status_code, "invalid_json")
        message = f"{request.method} {request.url.path[:200]}: {error.detail}."
        return error_response(Invalid(code, message), error.status_code)
    if isinstance(error, RequestValidationError):
        error = _invalid(error.errors()[0])
    return error_response(error if isinstance(error, Refusal) else unexpected())


def _invalid(problem: Any) -> Refusal:
    if problem["type"] == "json_invalid":
        return invalid_json(problem["ctx"]["error"])
    if isinstance(problem.get("input"), bytes):
        return Invalid("invalid_json", "Send JSON, with `Content-Type: application/json`.")
    return invalid_field(problem, problem["loc"][1:])
