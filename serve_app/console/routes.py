"""Serves the console's files to anyone. They hold no data: the pages fetch that as the viewer who is signed in."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.staticfiles import StaticFiles

# The policy allows no inline script or style, no other host, no frames, and no way to turn a string into markup. So
# names and model output can only ever be shown as text.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
HEADERS = {
    "content-security-policy": POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    # The browser checks its copy on each use, so that an upgrade never mixes old files with new ones.
    "cache-control": "no-cache",
}

router = APIRouter(include_in_schema=False)
_files = StaticFiles(directory=Path(__file__).with_name("static"))


@router.get("/console")
@router.get("/console/{path:path}")
async def console_file(request: Request) -> Response:
    response = await _files.get_response(request.path_params.get("path") or "index.html", request.scope)
    response.headers.update(HEADERS)
    return response
