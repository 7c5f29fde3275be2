"""Stands in for an MCP server in playback."""

from collections.abc import Mapping, Sequence

from asgi_recorder._apis.content import member
from asgi_recorder._apis.folding.deltas import as_label, as_object
from asgi_recorder._apis.folding.unfold import without
from asgi_recorder._apis.stand_in import Json, MadeUp, StandIn

_SESSION_ID = "played"
_VERSION, _SUBSCRIPTION = "io.modelcontextprotocol/protocolVersion", "io.modelcontextprotocol/subscriptionId"
_CAPABILITIES: Json = {"tools": {}, "resources": {}, "prompts": {}}
_OF_2026 = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
_EMPTY_RESULTS: dict[str, Json] = {
    "resources/list": {"resources": []},
    "resources/templates/list": {"resourceTemplates": []},
    "prompts/list": {"prompts": []},
    "logging/setLevel": {},
}


class McpStandIn(StandIn):
    def in_one_form(self, request: Json) -> Json:
        """`_meta` and the `params` of `initialize` have ids, a trace's context and the client's version."""
        params = {} if self.opens_session(request) else without(as_object(request.get("params")), "_meta")
        return {"method": request.get("method")} | ({"params": params} if params else {})

    def addressed(self, message: Json, request: Json) -> Json:
        if "jsonrpc" not in message:
            return message
        if "method" not in message:
            # Where set-up is made up, a client may speak a later protocol than the recorded server did.
            result = message.get("result")
            is_older = _VERSION in _meta(request) and isinstance(result, dict) and "resultType" not in result
            return message | {"id": request.get("id")} | ({"result": _OF_2026 | as_object(result)} if is_older else {})
        params = dict(as_object(message.get("params")))
        if "progressToken" in params:
            params["progressToken"] = _meta(request).get("progressToken", params["progressToken"])
        if _SUBSCRIPTION in (meta := _meta(message)):
            params["_meta"] = meta | {_SUBSCRIPTION: request.get("id")}
        return message | {"params": params} if params else message

    def reply_headers(self, request: Json) -> dict[str, str]:
        return {"mcp-session-id": _SESSION_ID} if self.opens_session(request) else {}

    def opens_session(self, request: Json) -> bool:
        return request.get("method") == "initialize"

    def fixed_reply(self, request: Json) -> MadeUp | None:
        """How many of these a client sends depends on timing."""
        if "method" not in request or as_label(request["method"]).startswith("notifications/"):
            return MadeUp(202)
        return _result(request, {}) if request["method"] == "ping" else None

    def session_reply(self, method: str, headers: Mapping[bytes, bytes]) -> MadeUp | None:
        """405 is how a server says that it has no stream of its own to listen to."""
        if method not in ("GET", "DELETE") or headers.get(b"mcp-session-id") != _SESSION_ID.encode():
            return None
        return MadeUp(405 if method == "GET" else 200)

    def set_up(self, request: Json, calls: Sequence[Json]) -> MadeUp | None:
        method = as_label(request.get("method"))
        if method == "initialize":
            version, server = member(request.get("params"), "protocolVersion"), {"name": "playback", "version": "1"}
            return _result(request, {"protocolVersion": version, "capabilities": _CAPABILITIES, "serverInfo": server})
        if method == "server/discover":
            return _result(
                request, {"supportedVersions": [_meta(request).get(_VERSION)], "capabilities": _CAPABILITIES}
            )
        if method == "tools/list":
            called = [call.get("params") for call in calls if call.get("method") == "tools/call"]
            names = dict.fromkeys(as_label(member(params, "name")) for params in called)
            tools = [{"name": name, "inputSchema": {"type": "object"}} for name in names]
            return _result(request, {"tools": tools})._replace(lists_tools=True)
        return _result(request, _EMPTY_RESULTS[method]) if method in _EMPTY_RESULTS else None


def _meta(message: Json) -> Json:
    return as_object(member(message.get("params"), "_meta"))


def _result(request: Json, result: Json) -> MadeUp:
    required = _OF_2026 if _VERSION in _meta(request) else {}
    return MadeUp(200, {"jsonrpc": "2.0", "id": request.get("id"), "result": result | required})
