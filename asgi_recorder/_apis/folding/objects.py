"""A stream in which each event has the shape of the whole reply, with only the new text in it."""

from typing import Any, ClassVar

from asgi_recorder._apis.folding.deltas import add_per_token
from asgi_recorder._apis.folding.fold import Fold
from asgi_recorder._apis.folding.values import Fields, Text


class ObjectFold(Fold):
    texts: ClassVar[dict[str, str]]
    """The keys of generated text, each with the kind of its live delta."""
    forced: ClassVar[tuple[str, ...]]
    """The keys that are kept past the limit."""
    per_token: ClassVar[tuple[str, ...]] = ()
    closing_key: ClassVar[str] = ""
    """True in the last event, and false in the others."""

    def apply(self, event: dict[str, Any]) -> bool:
        if not (type(event.get(self.closing_key)) is bool if self.closing_key else self.claims(event)):
            return False
        self.signals.closed |= event.get(self.closing_key) is True
        self.add(self.head, event)
        return True

    def add(self, fields: Fields, delta: dict[str, Any]) -> None:
        for key, value in delta.items():
            if key in self.texts and type(value) is str:
                fields.node(key, Text, force=True)
                self.add_text(fields, key, value, self.texts[key])
            elif key in self.per_token:
                add_per_token(fields, key, value)
            else:
                self.add_member(fields, key, value)

    def add_member(self, fields: Fields, key: str, value: Any) -> None:
        fields.merge(key, value, force=key in self.forced)
