"""The paths of an API, and the model that some of them name."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

_MODEL = re.compile(r"/(?:tunedM|m)odels/([^/]+):\w+$")
_BEDROCK_VERBS = ("converse", "converse-stream", "invoke", "invoke-with-response-stream", "count-tokens")

WEBSOCKET = "WEBSOCKET"
"""In the place of a method, for the path of a socket."""


class Path(NamedTuple):
    end: str
    """A glob for the end of a path. A `*` at its own end stands for the rest of one segment."""
    method: str = "POST"
    is_mixed: bool = False
    """Whether other APIs are served there too, so that the bodies must have this one's shape."""
    is_common: bool = False
    """Whether a host may well use it for itself. It is then mixed, and recorded by default only when outbound."""
    needs_shape: bool = False
    """Whether a host may use it for itself, and is recorded by default only if its bodies have this API's shape."""
    unless: tuple[str, ...] = ()
    """Ends that the glob matches, but that are not this API."""

    @property
    def is_sure(self) -> bool:
        """Whether it is a model's whatever its bodies are."""
        return not (self.is_common or self.needs_shape)


INVOKE_PATHS = (Path("/model/*/invoke", is_mixed=True), Path("/model/*/invoke-with-response-stream", is_mixed=True))
"""Bedrock's, for each model's own bodies."""
RAW_PREDICT_PATHS = (
    Path("/publishers/*/models/*:rawPredict", is_mixed=True, unless=("/count-tokens:rawPredict",)),
    Path("/publishers/*/models/*:streamRawPredict", is_mixed=True),
)
"""Vertex's, for the same."""


def matcher(paths: Iterable[Path]) -> Callable[[str], object]:
    """A test of whether a path is one of these. It runs on a host's every request, so a pattern is tried last."""
    paths = list(paths)
    plain = tuple(path.end for path in paths if "*" not in path.end)
    globs = [path.end for path in paths if "*" in path.end]
    ends = tuple(glob.rpartition("*")[2] for glob in globs if not glob.endswith("*"))
    folders = tuple(glob.rpartition("/")[0] for glob in globs if glob.endswith("*"))
    unless = tuple(end for path in paths for end in path.unless)
    match = re.compile("|".join(fnmatch.translate(f"*{glob}") for glob in globs)).match

    def matches(path: str) -> object:
        if plain and path.endswith(plain):
            return True
        may_match = (ends and path.endswith(ends)) or (folders and path.rpartition("/")[0].endswith(folders))
        return may_match and not path.endswith(unless) and match(path)

    return matches


def model_span(path: str) -> tuple[int, int]:
    """Where a path names its model; empty if it does not. At Bedrock that may be an ARN, with slashes."""
    before, _, verb = path.rstrip("/").rpartition("/")
    if verb in _BEDROCK_VERBS and "/model/" in before:
        return before.index("/model/") + len("/model/"), len(before)
    found = ":" in verb and _MODEL.search(path.rstrip("/"), max(0, before.rfind("/")))
    return found.span(1) if found else (0, 0)


def model_in(path: str) -> str:
    return path[slice(*model_span(path))]
