"""OpenAI's images: generations, edits and variations. Many other providers have the same paths."""

from typing import Any

from asgi_recorder._apis import billed
from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.content import Content, as_list, counted, first, full_length, member, uploaded
from asgi_recorder._apis.folding.deltas import as_label, as_object, objects
from asgi_recorder._apis.folding.fold import Fold
from asgi_recorder._apis.folding.unfold import Events, Folded, without
from asgi_recorder._apis.folding.values import Items
from asgi_recorder._apis.folding.writers import NamedSseWriter
from asgi_recorder._apis.paths import Path
from asgi_recorder._apis.turns import Media, Part, Text, Turn, as_text

_OF_AN_IMAGE = ("b64_json", "url", "revised_prompt", "encrypted_edit_state")
_PICTURES = ("image", "images", "mask")


class ImagesFold(Fold):
    """A partial image is a draft of one that follows, so it is only a sign that the model is at work."""

    type_prefixes = (b"image_generation.", b"image_edit.")

    @staticmethod
    def claims(event: Json) -> bool:
        return as_label(event.get("type")).startswith(("image_generation.", "image_edit."))

    @staticmethod
    def empty_event(name: bytes) -> Json | None:
        return {"type": name.decode("latin-1")} if name.startswith(ImagesFold.type_prefixes) else None

    def apply(self, event: Json) -> bool:
        stage = as_label(event.get("type")).partition(".")[2]
        if not self.claims(event) or stage not in ("partial_image", "completed"):
            return False
        self.signals.has_token = True
        self.head.merge("created", event.get("created_at"), force=True)
        for key, value in without(event, *_OF_AN_IMAGE, "type", "created_at", "partial_image_index", "usage").items():
            self.head.merge(key, value, force=key == "model")
        if stage == "completed":
            self.head.node("data", Items, force=True).add([{key: event[key] for key in _OF_AN_IMAGE if key in event}])
            self.add_usage(event.get("usage"))
            self.signals.closed = True
        return True

    def reply(self) -> Json:
        return self.with_usage({"data": []} | self.head.value())


class Images(Dialect):
    name = "images"
    paths = tuple(Path(f"/images/{end}", needs_shape=True) for end in ("generations", "edits", "variations"))
    operation = "generate_content"
    folds = (ImagesFold,)
    sse_writer = NamedSseWriter
    input_keys = ("prompt", *_PICTURES)
    output_keys = ("data", "image")
    binary_key = "image"
    usual_unit = billed.IMAGE_OUT.name
    keeps_to_its_paths = True
    is_conversational = False

    def has_shape(self, path: str, request: Json, reply: Any) -> bool:
        is_asked = "prompt" in request or "image" in request
        if reply is None:
            return is_asked and any(key in request for key in ("model", "size", "n", "response_format"))
        return (is_asked or not request) and super().has_shape(path, request, reply)

    def measures(self, request: Json, reply: Json) -> dict[str, float | None]:
        return {"images": full_length(as_list(reply.get("data"))) or None}

    def settings(self, request: Json) -> Json:
        return {"choice.count": request.get("n")}

    def unfold(self, folded: Folded) -> Events | None:
        if not self.claims_reply(reply := folded.reply):
            return None
        kind = "image_edit" if any(map(folded.request.get, _PICTURES)) else "image_generation"
        head = {"type": f"{kind}.completed", "created_at": reply.get("created")} | without(reply, "created", "data")
        return Events([head | image for image in objects(reply["data"])])

    def request_turns(self, request: Json, content: Content) -> list[Turn]:
        pictures = [uploaded("image", one) for key in _PICTURES for one in as_list(request.get(key))]
        parts = [*content.parts(request.get("prompt")), *pictures]
        return [Turn("user", parts, label="prompt")] if parts else []

    def claims_reply(self, reply: Json) -> bool:
        """Many a list has items with a `url`. One of images says when it was made, or its items have no ids."""
        if type(images := reply.get("data")) is not list:
            return False
        if not any(images):  # a stream that has given only drafts
            return "created" in reply and "output_format" in reply
        image = as_object(images[0])
        return bool(image.get("b64_json") or (image.get("url") and ("created" in reply or "id" not in image)))

    def reply_turns(self, reply: Json, request: Json, content: Content) -> list[Turn]:
        parts: list[Part] = []
        for image in reply["data"]:
            parts += [Text(prompt)] if (prompt := as_label(member(image, "revised_prompt"))) else []
            place = first(image, "b64_json", "url")
            parts += [Media("image", as_text(place))] if place else content.parts([image])
        return [Turn("assistant", parts, label=counted(reply["data"], "image"))]
