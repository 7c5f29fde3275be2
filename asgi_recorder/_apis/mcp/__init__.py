"""The Model Context Protocol over Streamable HTTP, with the sessions of 2025 and without them.

Each POST is one JSON-RPC message. A call is one that uses a tool, a resource or a prompt. The rest is housekeeping.
"""

import re
from typing import Any

from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.content import Content, as_list, first, joined_text, member, rest
from asgi_recorder._apis.folding.deltas import as_label, as_object
from asgi_recorder._apis.folding.unfold import Events, Folded
from asgi_recorder._apis.mcp.fold import McpFold
from asgi_recorder._apis.mcp.stand_in import McpStandIn
from asgi_recorder._apis.sorting import Sort
from asgi_recorder._apis.tokens import Usage
from asgi_recorder._apis.turns import Data, Media, Part, Text, ToolCall, ToolResult, Turn, as_text, json_text
from asgi_recorder._common import jsonlib

_CALLS = ("tools/call", "resources/read", "prompts/get")
_HOUSEKEEPING = re.compile(
    r"initialize|ping|server/discover|(?:tools|resources|prompts|logging|completion|subscriptions|tasks|notifications)/.*"
)

_SHORT_MEMBER = rb'\s*+"(?:jsonrpc|id)"\s*+:\s*+(?:"(?:[^"\\]|\\.)*+"|[\w.+-]++)\s*+'
_METHOD = rb'\s*+"method"\s*+:\s*+"([\w/\\]*+)"'
_OPENING = re.compile(rb'\s*+\{(?:%b,)*+(?:%b|\s*+"(?!(?:jsonrpc|id|method)")([^"]*+)")' % (_SHORT_MEMBER, _METHOD))
_ENDING = re.compile(rb",%b\s*+(?:,%b)*+\}\s*+\Z" % (_METHOD, _SHORT_MEMBER))
_EDGE_BYTES = 512
_PREVIEW_CHARS, _MAX_ERROR_CHARS = 200, 4096


class Mcp(Dialect):
    name = "mcp"
    own_headers = ("mcp-protocol-version", "mcp-method", "mcp-session-id")
    marks = (("accept", "text/event-stream"), *((name, "") for name in own_headers))
    headers = ("mcp-protocol-version",)
    credential_headers = ("mcp-session-id",)
    # Of OAuth, by which a client signs in. Its other secrets are known by their names.
    credential_fields = ("code_verifier", "assertion")
    operation = "execute_tool"
    folds = (McpFold,)
    stand_in = McpStandIn()
    tool_keys = ()
    calls_tools = resumes_streams = True
    is_billed = is_conversational = False

    def sort(self, start: bytes, is_whole: bool) -> Sort:
        """Every known client writes `method` before `params`. JSON allows the other order, so that is read too."""
        found = _OPENING.match(start, 0, _EDGE_BYTES)
        if found is None:
            may_begin = len(start) < _EDGE_BYTES and start.lstrip()[:1] in (b"", b"{")
            return Sort.UNDECIDED if may_begin and not is_whole else Sort.OTHER
        if found[2] == b"params" and not is_whole:
            return Sort.UNDECIDED
        if found[2] == b"params":
            found = _ENDING.search(start[-_EDGE_BYTES:])
        elif found[2] in (b"result", b"error") and b'"jsonrpc"' in start[:_EDGE_BYTES] + start[-_EDGE_BYTES:]:
            return Sort.HOUSEKEEPING  # the answer to a server's question
        method = (found[1] or b"").replace(b"\\", b"").decode() if found else ""
        return Sort.CALL if method in _CALLS else Sort.HOUSEKEEPING if _HOUSEKEEPING.fullmatch(method) else Sort.OTHER

    def opens_session(self, request: Json) -> bool:
        params = as_object(request.get("params"))
        return request.get("method") == "initialize" and "protocolVersion" in params and "clientInfo" in params

    def tool_call(self, request: Json) -> ToolCall:
        params = as_object(request.get("params"))
        return ToolCall("", as_label(first(params, "name", "uri")), as_text(params.get("arguments")))

    def preview(self, request: Json) -> str:
        call = self.tool_call(request)
        words = f"{call.name[:_PREVIEW_CHARS]} {call.arguments[: 4 * _PREVIEW_CHARS]}".removesuffix(" {}").split()
        return jsonlib.fix_surrogates(" ".join(words)[:_PREVIEW_CHARS])

    def usage(self, reply: Json) -> Usage | None:
        return None

    def reply_id(self, reply: Json) -> str:
        """The id of a JSON-RPC message is only a number that each client counts up."""
        return ""

    def finish_reasons(self, reply: Json) -> list[str]:
        """Only a result that is not the call's last has one, such as `input_required`."""
        kind = as_label(member(reply.get("result"), "resultType"))
        return [kind] if kind not in ("", "complete") else []

    def reported_error(self, reply: Json) -> Any:
        if member(result := reply.get("result"), "isError") is not True:
            return reply.get("error")
        said = joined_text(member(result, "content")) or as_text(member(result, "structuredContent"))
        return {"type": "tool_error", "message": said[:_MAX_ERROR_CHARS] or "The tool failed, and gave no reason."}

    def is_finished(self, reply: Json) -> bool:
        return "result" in reply or "error" in reply

    def unfold(self, folded: Folded) -> Events | None:
        reply = folded.reply
        return Events([reply] if self.is_finished(reply) else []) if self.claims_reply(reply) else None

    def request_turns(self, request: Json, content: Content) -> list[Turn]:
        if not (call := self.tool_call(request)).name:
            return []
        others = rest(as_object(request.get("params")), "name", "uri", "arguments", "_meta")
        parts: list[Part] = [ToolCall(call.id, call.name, call.arguments, others)]
        return [Turn("assistant", parts, label=as_label(request.get("method")))]

    def claims_reply(self, reply: Json) -> bool:
        return "jsonrpc" in reply

    def reply_turns(self, reply: Json, request: Json, content: Content) -> list[Turn]:
        if "result" not in reply:
            return []
        result = reply["result"]
        blocks = [
            *as_list(member(result, "content")),
            *({"type": "resource", "resource": one} for one in as_list(member(result, "contents"))),
            *(block for one in as_list(member(result, "messages")) for block in as_list(member(one, "content"))),
        ]
        parts = content.parts(blocks)
        if (structured := member(result, "structuredContent")) is not None and not _repeats(structured, parts):
            parts.append(Data(json_text(structured), "structuredContent"))
        if not parts and first(result, "content", "contents", "messages") is None:
            parts.append(Data(json_text(result)))
        return [Turn("tool", [ToolResult("", parts, member(result, "isError") is True)])]

    def read_block(self, kind: str, block: Json, content: Content) -> list[Part] | None:
        source = block.get("resource") if kind == "resource" else block
        if kind == "resource" and isinstance(text := member(source, "text"), str):
            return [Text(text)]
        if kind not in ("image", "audio", "resource", "resource_link"):
            return None
        facts = (member(source, key) for key in ("name", "mimeType", "uri", "data", "blob"))
        description = " · ".join(map(as_text, filter(None, facts)))
        return [Media(kind if kind in ("image", "audio") else "file", description, json_text(block))]


def _repeats(structured: Any, parts: list[Part]) -> bool:
    """A server sends it as text too, for older clients. Python's SDK wraps a value that is no object in `result`."""
    texts = [part.text for part in parts if isinstance(part, Text)]
    if len(texts) != 1:
        return False
    return as_text(member(structured, "result")) == texts[0] or structured == jsonlib.loads_object(texts[0])
