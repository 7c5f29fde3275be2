"""The list of a record's media, as backends outside memory write it: JSON, without the contents."""

from collections.abc import Callable, Collection, Mapping, Sequence

import orjson

from asgi_recorder._wire.stubs import Kept, Missing

ALL = range(2**31)
"""For `wanted`."""


def write_list(media: Sequence[Kept]) -> bytes:
    def entry(kept: Kept) -> dict[str, object]:
        if kept.missing:
            return {"missing": kept.missing}
        return {"digest": kept.digest, "bytes": kept.size} | ({"url_safe": True} if kept.is_url_safe else {})

    return orjson.dumps(list(map(entry, media)))


def read_list(
    data: bytes | str | None, wanted: Collection[int], read_contents: Callable[[list[str]], Mapping[str, bytes | None]]
) -> list[Kept]:
    """What `Backend.media` gives. `read_contents` is asked once, for the digests of those that are wanted."""
    media = [
        Kept(missing=Missing(entry["missing"]))
        if "missing" in entry
        else Kept(entry["digest"], entry["bytes"], entry.get("url_safe", False))
        for entry in orjson.loads(data or "[]")
    ]
    digests = {kept.digest for number, kept in enumerate(media) if number in wanted and kept.digest}
    contents = read_contents(list(digests)) if digests else {}
    return [kept._replace(content=contents.get(kept.digest)) for kept in media]
