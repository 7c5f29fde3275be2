"""Reads the calls of a playback file, of anything that has records, or of a vcrpy cassette."""

import json
import os
import re
import secrets
from pathlib import Path

from asgi_recorder._files.problems import BadFile
from asgi_recorder._recordings import file
from asgi_recorder._recordings.recorded import Recorded
from asgi_recorder._recordings.records import calls_of
from asgi_recorder._runtime.log import logger

_START_BYTES = 4096
_CASSETTE = re.compile(
    r'^(?:interactions:|\s*"interactions"\s*:)|\A\{"(?:version": ?1, ?")?interactions"', re.MULTILINE
)
_OURS = re.compile(rf'(?:^|[{{,])\s*"{file.MARK}"\s*:', re.MULTILINE)


def is_playback_file(path: Path) -> bool:
    """Also where a tool has sorted its keys."""
    with path.open("rb") as opened:
        start = _text(opened.read(_START_BYTES))
    return bool(_OURS.search(start) or re.match(r'\s*\{\s*"calls"\s*:', start) or not start.strip())


def read_calls(path: Path) -> list[Recorded]:
    """Raises `BadFile` or `OSError`."""
    if is_playback_file(path):
        try:
            return file.read(_text(path.read_bytes()))
        except ValueError as error:
            raise BadFile(f"{path}{error}.") from None
    with path.open("rb") as opened:
        is_cassette = _CASSETTE.search(_text(opened.read(_START_BYTES)))
    if is_cassette:
        from asgi_recorder._playback.cassettes import read_cassette

        return read_cassette(path)
    return read_recorded_calls(str(path))


def read_recorded_calls(place: str) -> list[Recorded]:
    """Of anything that `--file` reads."""
    from asgi_recorder._files.records import read_records

    return calls_of(read_records(place, lambda line: logger.warning("asgi-recorder: %s", line)))


def write_whole(path: Path, data: bytes) -> None:
    """A kill, or another process that writes it too, leaves one whole file."""
    path = path.resolve()
    if path.exists() and path.read_bytes() == data:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    beside = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        beside.write_bytes(data)
        os.replace(beside, path)
    finally:
        beside.unlink(missing_ok=True)


def _text(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), "replace")
