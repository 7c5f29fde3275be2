"""The service's own routes: a notebook, which was here before any model was."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

MAX_NOTES = 1000
MAX_NOTE_BYTES = 10_000


async def index(request: Request) -> Response:
    paths = {"notes": "notes", "openai_api": "v1", "health": "health", "recorded_requests": "engines/requests"}
    paths |= {"watch_a_request_fail": "trip", "start_an_agent": "agent"}
    return JSONResponse({name: f"{request.base_url}{path}" for name, path in paths.items()})


async def list_notes(request: Request) -> Response:
    return JSONResponse(request.app.state.notes)


async def add_note(request: Request) -> Response:
    """The body is the note's text."""
    notes, body = request.app.state.notes, b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_NOTE_BYTES:
            return JSONResponse({"error": f"A note can have at most {MAX_NOTE_BYTES} bytes."}, 413)
    if not body.strip():
        return JSONResponse({"error": "Send the note's text as the request body."}, 400)
    if len(notes) >= MAX_NOTES:
        return JSONResponse({"error": f"The notebook is full, at {MAX_NOTES} notes."}, 409)
    notes.append({"id": len(notes) + 1, "text": body.decode("utf-8", "replace")})
    return JSONResponse(notes[-1], 201)


routes = [
    Route("/", index),
    Route("/notes", list_notes),
    Route("/notes", add_note, methods=["POST"]),
]
