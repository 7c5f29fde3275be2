"""Tests go through public names, so that private modules can change without them."""

import ast
import re

import pytest

from tests.support.parts import ROOT

WITHOUT_IO = (
    *("_apis", "_wire", "_record", "_build", "_cost", "_conversations", "_exports"),
    *(
        "_recordings",
        "_common.jsonlib",
        "_common.sse",
        "_files.json_stream",
        "_outputs.genai_content",
        "_replay.destination",
    ),
    *("_proxy.client_hello", "_proxy.requests", "_proxy.user_proxies.covers"),
    *("client._follower", "client._service"),
)
"""Any test may import these, and what is below them."""

EXCEPTIONS = {
    "capture/test_passthrough.py": "it breaks each part of the recorder in turn",
    "capture/test_threads.py": "it switches threads at each line of the capture",
    "cli/support.py": "it writes databases whose records have given ids and times",
    "cli/test_view.py": "it serves `view` in its own process, and shortens the wait before progress is shown",
    "hooks/test_aiohttp.py": "it breaks each part of the hook in turn",
    "hooks/test_answers.py": "it gives the hooks a player that counts, declines and breaks",
    "hooks/test_httpx.py": "it breaks each part of the hook in turn",
    "hooks/test_urllib3.py": "it breaks each part of the hook in turn",
    "hosts/test_stopping.py": "it keeps the queues from writing until they are flushed",
    "outputs/forking.py": "it checks that each import in the recorder's threads holds the lock against forks",
    "outputs/test_processes.py": "it copies the history's descriptor while that is locked, as a fork would",
    "project/surface.py": "it lists the flags of the commands",
    "project/test_layers.py": "the private modules are its subject",
    "project/test_public_names.py": "it has samples of what it forbids",
    "sockets/test_carriers.py": "it breaks each part of a socket's tap in turn",
    "store/sqlite/support.py": "it fills and reads a file with no recorder",
    "store/sqlite/test_backend.py": "it is the SQLite backend's own suite",
    "store/sqlite/test_the_file.py": "it stops writers under the file's lock",
    "store/test_backends.py": "it is the one suite for all backends",
    "web/test_events.py": "it makes the rendering of an event fail, and counts work that has no visible result",
    "web/test_readers.py": "it shortens the time after which a reader is stalled, and lowers the budget",
    "web/test_updates.py": "it shortens and stops the sweep",
}


def names_in(node):
    """Strings count too: they are programs for other processes, and the targets of `monkeypatch`."""
    match node:
        case ast.Import():
            return [alias.name for alias in node.names]
        case ast.ImportFrom():
            return [f"{node.module}.{alias.name}" for alias in node.names]
        case ast.Attribute(value=ast.Name(id="asgi_recorder")):
            return [f"asgi_recorder.{node.attr}"]
        case ast.Attribute():
            return [f".{node.attr}"]
        case ast.Constant(value="asgi_recorder."):  # the start of a name that is put together
            return ["asgi_recorder._any"]
        case ast.Constant(value=str()):
            return re.findall(r"\basgi_recorder\.[\w.]+|\._\w+", node.value)
    return []


def is_forbidden(name):
    package, _, inside = name.partition(".")
    if package != "asgi_recorder":
        return name in ("._parts", "._recorder")
    is_private = any(re.match("_[^_]", part) for part in inside.split("."))
    return is_private and not f"{inside}.".startswith(tuple(f"{part}." for part in WITHOUT_IO))


def forbidden_names(source):
    return sorted({name for node in ast.walk(ast.parse(source)) for name in names_in(node) if is_forbidden(name)})


def test_only_the_listed_files_use_private_names():
    tests = ROOT / "tests"
    found = {file.relative_to(tests).as_posix(): forbidden_names(file.read_bytes()) for file in tests.rglob("*.py")}
    assert {file: names for file, names in found.items() if names and file not in EXCEPTIONS} == {}
    assert [file for file in EXCEPTIONS if not found.get(file)] == [], "these need no exception any more"


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("import asgi_recorder._store.hub", ["asgi_recorder._store.hub"]),
        ("from asgi_recorder import Record, _recorder", ["asgi_recorder._recorder"]),
        ("from asgi_recorder._common import sse, tls", ["asgi_recorder._common.tls"]),
        ("from asgi_recorder.client._sync import Client", ["asgi_recorder.client._sync.Client"]),
        ("asgi_recorder._web", ["asgi_recorder._web"]),
        ("app._recorder._parts.store", ["._parts", "._recorder"]),
        ("monkeypatch.setattr('asgi_recorder._web.feed.LIMIT', 1)", ["asgi_recorder._web.feed.LIMIT"]),
        ("monkeypatch.setattr(f'asgi_recorder.{part}', 1)", ["asgi_recorder._any"]),
        ("run('recorder._parts.flush()')", ["._parts"]),
        ("from asgi_recorder._record.record import Stored; from asgi_recorder.__main__ import main", []),
    ],
)
def test_each_way_to_reach_a_private_name_is_noticed(source, names):
    assert forbidden_names(source) == names
