"""The pytest plugin: `@pytest.mark.playback` and `--playback`.

It stands outside the package, so that a run with no such test imports nothing more.
"""

import contextlib
import hashlib
import os
import re
import shlex
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

if TYPE_CHECKING:
    from asgi_recorder import Record
    from asgi_recorder._playback.session import Session

_MAX_NAME_CHARS = 100


class _Open(NamedTuple):
    session: "Session"
    calls: Sequence["Record"]
    block: contextlib.ExitStack
    problems: list[str]
    """The phases of the test that did not pass."""


class _NotPassed(Exception):
    """Ends a block, so that its file is left as it was."""


_OPEN = pytest.StashKey[_Open]()


def pytest_addoption(parser: pytest.Parser) -> None:
    about = "for tests marked playback: play (the default) answers from their files, update sends the calls that a "
    about += "file lacks, and record sends all"
    parser.getgroup("asgi-recorder").addoption("--playback", choices=("play", "update", "record"), help=about)


def pytest_configure(config: pytest.Config) -> None:
    about = "answer the test's model calls from a file, by default recordings/<module>/<test>.json beside it"
    config.addinivalue_line("markers", f"playback(path=None, mode='play', ignore=()): {about}")


@pytest.fixture
def playback_calls(request: pytest.FixtureRequest) -> Sequence["Record"]:
    """The finished model calls of a test that is marked `playback`, oldest first."""
    if _OPEN not in request.node.stash:
        pytest.fail("playback_calls needs @pytest.mark.playback on its test.", pytrace=False)
    calls: Sequence[Record] = request.node.stash[_OPEN].calls
    return calls


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    """Fixtures are inside the block, so that none of their calls reaches the network either."""
    if marker := item.get_closest_marker("playback"):
        try:
            _open(item, *marker.args, **marker.kwargs)
        except (ValueError, TypeError) as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
    return (yield from _failing_on_a_miss(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    return (yield from _failing_on_a_miss(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    try:
        return (yield from _failing_on_a_miss(item))
    finally:
        if found := item.stash.get(_OPEN, None):
            del item.stash[_OPEN]
            with contextlib.suppress(_NotPassed), found.block:
                if found.problems:
                    raise _NotPassed


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """unittest's failures are never raised to pytest."""
    report = yield
    if (found := item.stash.get(_OPEN, None)) and not report.passed:
        found.problems.append(report.when)
    return report


def _open(item: pytest.Item, path: Any = None, mode: str = "play", ignore: Any = ()) -> None:
    from asgi_recorder._playback.block import playing
    from asgi_recorder._playback.session import Session
    from asgi_recorder._recorder import recorder_for_playback

    file = _default_path(item) if path is None else item.path.parent / path
    test = f"{os.path.relpath(item.path, item.config.invocation_params.dir)}::{item.nodeid.partition('::')[2]}"
    how = f"To record it: pytest --playback=update {shlex.quote(test)}"
    capture, block = recorder_for_playback()._parts.capture, contextlib.ExitStack()
    session = Session(file, item.config.getoption("--playback") or mode, ignore, capture, how)
    item.stash[_OPEN] = _Open(session, block.enter_context(playing(session, capture)), block, [])


def _failing_on_a_miss(item: pytest.Item) -> Generator[None, None, None]:
    """Whatever the test has done with the exception."""
    if (found := item.stash.get(_OPEN, None)) is None:
        return (yield)
    misses = found.session.misses
    try:
        yield
    except BaseException as error:
        found.problems.append(type(error).__name__)
        if not misses or isinstance(error, KeyboardInterrupt):
            raise
    if misses:
        message, misses[:] = str(misses[0]), []
        found.problems.append("miss")
        raise pytest.fail.Exception(f"PlaybackMiss: {message}", pytrace=False)


def _default_path(item: pytest.Item) -> Path:
    """A name that had to be changed gets a hash, so that no two tests share a file."""
    name = item.nodeid.partition("::")[2].replace("::", ".") or item.name
    safe = re.sub(r"[^\w.\[\]=+,-]", "_", name)[:_MAX_NAME_CHARS]
    suffix = "" if safe == name else f"-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"
    return item.path.parent / "recordings" / item.path.stem / f"{safe}{suffix}.json"
