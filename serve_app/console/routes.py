"""Serves the console's files, to anyone. They hold no data: the pages fetch that with their viewer's key."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.staticfiles import StaticFiles

# No inline script or style, no other host, no frames, and no way to turn a string into markup.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
HEADERS = {
    "content-security-policy": POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",  # Kept, but checked each time, so that an upgrade never mixes old files with new.
}

router = APIRouter(include_in_schema=False)
_files = StaticFiles(directory=Path(__file__).with_name("static"))


@router.get("/console")
async def page(request: Request) -> Response:
    return await file("", request)


@router.get("/console/{path:path}")
async def file(path: str, request: Request) -> Response:
    response = await _files.get_response(path or "index.html", request.scope)
    response.headers.update(HEADERS)
    return response
