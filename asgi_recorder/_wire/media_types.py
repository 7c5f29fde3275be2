"""The type of inline media, from its first bytes and the JSON around its stub; and the types that are safe to serve."""

import binascii
import re
import struct
from contextlib import suppress
from typing import NamedTuple

from asgi_recorder._wire.stubs import Placed


class _Raw(NamedTuple):
    """A format of audio with no header, and one channel."""

    wav_format: int
    sample_bytes: int
    usual_rate: int


UNKNOWN = "application/octet-stream"

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff[\xc0-\xfe]",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/avif": rb"....ftypavi",
    "image/heic": rb"....ftyp(?:hei|mif1)",
    "image/tiff": rb"II\*\0|MM\0\*",
    "audio/wav": rb"RIFF....WAVE",
    "audio/mpeg": rb"ID3[\2-\4]",
    "audio/ogg": rb"OggS\0",
    "audio/flac": rb"fLaC",
    "audio/mp4": rb"....ftypM4A",
    "video/mp4": rb"....ftyp",
    "video/webm": rb"\x1aE\xdf\xa3",
    "application/pdf": rb"%PDF-",
}
_FRAME_STARTS = {"audio/mpeg": rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb][\x10-\xef]", "audio/aac": rb"\xff[\xf1\xf9]"}
"""Raw samples may begin like these too, so they count only where nothing names a format."""
_BY_NAME = {
    **dict.fromkeys(("pcm", "pcm16", "l16", "pcm_s16le", "linear16"), "audio/pcm"),
    **dict.fromkeys(("pcmu", "g711_ulaw", "mulaw", "ulaw", "basic"), "audio/pcmu"),
    **dict.fromkeys(("pcma", "g711_alaw", "alaw"), "audio/pcma"),
    **{name: f"image/{name}" for name in ("png", "jpeg", "gif", "webp")},
    **{name: f"audio/{name}" for name in ("wav", "flac", "aac")},
    "jpg": "image/jpeg",
    "mp3": "audio/mpeg",
    "x-wav": "audio/wav",
    "opus": "audio/ogg",
    "pdf": "application/pdf",
    "txt": "text/plain",
    "csv": "text/csv",
    "md": "text/markdown",
    "html": "text/html",
}
_RAW_AUDIO = {"audio/pcm": _Raw(1, 2, 24000), "audio/pcma": _Raw(6, 1, 8000), "audio/pcmu": _Raw(7, 1, 8000)}
_SHOWN = {*_SIGNATURES, *_FRAME_STARTS, "audio/webm", "image/bmp"} - {"image/heic", "image/tiff", "application/pdf"}
_SAFE = {*_SHOWN, *_SIGNATURES, *_RAW_AUDIO, "text/plain", "text/csv"}
"""A browser runs nothing in these. SVG, HTML and XML must never be among them."""

_NEAR_BYTES = 300
_TYPE = re.compile(r"[a-z]{1,20}/[a-z0-9][a-z0-9.+_-]{0,99}")
_RATE = re.compile(r";\s*rate=([1-9]\d{3,5})\b")
_DATA_URI = re.compile(rb'data:([^",]*);base64,$')
_NAMED = re.compile(rb'"(?:media_?type|mime_?type|(?:output_)?format)\\?"\s*:\s*\\?"([^"]{1,120}?)\\?"', re.IGNORECASE)
_ASKED_FORMAT = re.compile(rb'"(?:audio"\s*:\s*\{[^{}]{0,200}?"format|response_format)"\s*:\s*"(\w{1,20})"')
_KIND = re.compile(rb"image|audio|video|b64_json")
_TO_STANDARD = str.maketrans("-_", "+/", "\r\n")


def type_of(body: bytes, placed: Placed, request: bytes) -> str:
    """Raw audio has its `;rate=`. A reply's audio may have its format only in the `request`."""
    before = body[max(0, placed.start - _NEAR_BYTES) : placed.start].rpartition(b"}")[2]
    after = body[placed.end : placed.end + _NEAR_BYTES].partition(b"{")[0]
    own, parents = before[before.rfind(b"{") + 1 :], before[: before.rfind(b"{") + 1]
    names = [*_DATA_URI.findall(before), *_NAMED.findall(own), *_NAMED.findall(after), *_NAMED.findall(parents)[::-1]]
    stated = next(filter(None, map(_named_type, names)), "")
    is_audio = stated.startswith("audio/") if stated else _KIND.findall(before)[-1:] == [b"audio"]
    first_bytes = b""
    with suppress(ValueError):
        first_bytes = binascii.a2b_base64(placed.stub.start.translate(_TO_STANDARD)[:32])
    if signed := _by_first_bytes(first_bytes, _SIGNATURES):
        return signed.replace("video/", "audio/") if is_audio else signed
    if stated or not is_audio:
        return stated or UNKNOWN
    asked = next(filter(None, map(_named_type, _ASKED_FORMAT.findall(request))), "")
    return asked or _by_first_bytes(first_bytes, _FRAME_STARTS) or _named_type(b"pcm")


def kind_of(media_type: str) -> str:
    """`image`, `audio`, `video` or `file`."""
    return kind if (kind := media_type.partition("/")[0]) in ("image", "audio", "video") else "file"


def safe_type(media_type: str) -> str:
    return media_type if media_type.partition(";")[0] in _SAFE else UNKNOWN


def file_name(safe_type: str, number: int) -> str:
    name = safe_type.partition(";")[0]
    extension = {"audio/mpeg": "mp3", "text/plain": "txt", UNKNOWN: "bin"}.get(name, name.partition("/")[2])
    return f"media-{number}.{extension}"


def is_raw_audio(media_type: str) -> bool:
    return media_type.partition(";")[0] in _RAW_AUDIO


def may_be_text(media_type: str) -> bool:
    return media_type.startswith("text/") or safe_type(media_type) == UNKNOWN


def can_be_shown(media_type: str) -> bool:
    """By a browser's `img`, `audio` or `video`, with `wav_header` before raw audio."""
    return media_type in _SHOWN or is_raw_audio(media_type)


def wav_header(media_type: str, size: int) -> bytes:
    """What makes a WAV file of so many bytes of raw audio."""
    name, _, rate = media_type.partition(";rate=")
    number, sample_bytes, _ = _RAW_AUDIO[name]
    shape = struct.pack("<IHHIIHH", 16, number, 1, int(rate), int(rate) * sample_bytes, sample_bytes, 8 * sample_bytes)
    return b"RIFF%bWAVEfmt %bdata%b" % (struct.pack("<I", 36 + size), shape, struct.pack("<I", size))


def _named_type(written: bytes) -> str:
    """Empty if it tells nothing."""
    text = written.replace(b"\\", b"").decode(errors="replace").lower()
    name = text.partition(";")[0].strip()
    name = _BY_NAME.get(name.removeprefix("audio/").removeprefix("image/"), name)
    if name in _RAW_AUDIO:
        return f"{name};rate={rate[1] if (rate := _RATE.search(text)) else _RAW_AUDIO[name].usual_rate}"
    return name if _TYPE.fullmatch(name) and name != UNKNOWN else ""


def _by_first_bytes(first_bytes: bytes, patterns: dict[str, bytes]) -> str:
    return next((name for name, pattern in patterns.items() if re.match(pattern, first_bytes, re.DOTALL)), "")
