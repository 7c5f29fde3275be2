"""A reply's stream has any number of notifications and questions to the client, and then the reply itself."""

from typing import Any

from asgi_recorder._apis.folding.fold import Fold
from asgi_recorder._common import jsonlib
from asgi_recorder._wire.shorten import shorten


class McpFold(Fold):
    content_keys = ("jsonrpc",)
    """So an error is kept without its envelope, as that of a reply which is not streamed."""

    _message = b'{"jsonrpc":"2.0"}'

    @staticmethod
    def claims(event: dict[str, Any]) -> bool:
        return "jsonrpc" in event

    def apply(self, event: dict[str, Any]) -> bool:
        if "method" in event:
            return True
        if self.signals.closed or not ("result" in event or "error" in event):
            return False
        whole = jsonlib.dumps(event)
        self._message, self.signals.closed = jsonlib.trimmed(shorten(whole, self.budget.room)), True
        self.budget.take(len(self._message), force=True)
        self.budget.truncated |= len(self._message) < len(whole)
        return True

    def reply(self) -> dict[str, Any]:
        return jsonlib.loads_object(self._message, keeps_digits=True)
