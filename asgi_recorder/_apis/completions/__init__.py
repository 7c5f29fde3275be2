"""OpenAI's text completions, and llama.cpp's own."""

from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.completions.fold import CompletionsFold, LlamaCppFold
from asgi_recorder._apis.content import Content
from asgi_recorder._apis.folding.aws import AwsFolder
from asgi_recorder._apis.folding.sse import SseFolder
from asgi_recorder._apis.paths import Path
from asgi_recorder._apis.turns import Turn


class Completions(Dialect):
    """A reply with `choices` is read by the chat dialect, since servers mix the two kinds of choice."""

    name = "completions"
    paths = (Path("/completions"),)
    operation = "text_completion"
    framings = (SseFolder, AwsFolder)
    folds = (CompletionsFold, LlamaCppFold)
    input_keys = ("system", "prompt", "suffix")
    output_keys = ("content", "prompt")

    def request_turns(self, request: Json, content: Content) -> list[Turn]:
        return [
            *content.turn("system", request.get("system")),
            *content.batch("prompt", request.get("prompt")),
            *content.turn("user", request.get("suffix"), "suffix"),
        ]

    def claims_reply(self, reply: Json) -> bool:
        return isinstance(reply.get("content"), str) and "choices" not in reply

    def reply_turns(self, reply: Json, request: Json, content: Content) -> list[Turn]:
        return content.turn("assistant", reply["content"])
