"""What every reply of the feed has in common."""

from typing import Any
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response

from asgi_recorder._common import jsonlib
from asgi_recorder._record.filters import BadParameter
from asgi_recorder._runtime.process import process

HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}

_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    405: "invalid_request_error",
    407: "invalid_request_error",
    502: "upstream_error",
    503: "unavailable_error",
}


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, headers: dict[str, str] | None = None):
        self.response = json_reply(error_of(status, message, param), status, headers)


def error_of(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(status, "server_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def count_headers(count: int) -> dict[str, str]:
    """How many records a request acted on, and whose they were."""
    return {"x-recorder-count": str(count), "x-recorder-instance": quote(process.name, safe=":")}


def flag(request: Request, name: str) -> bool:
    value = _FLAGS.get(request.query_params.get(name, "").lower() or "false")
    if value is None:
        raise BadParameter(name, "must be true or false")
    return value


def json_reply(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(jsonlib.dumps(value), status, HEADERS | (headers or {}), "application/json")
