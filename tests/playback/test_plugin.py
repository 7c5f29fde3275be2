"""The pytest plugin, in a pytest of its own."""

import os
import subprocess
import sys

from tests.support.parts import ROOT

TESTS = """
import os, sys, unittest, pytest
from tests.playback.echo import say

URL, TEXT = os.environ["URL"], os.environ["TEXT"]

@pytest.mark.playback
@pytest.mark.parametrize("text", ["a/b", "a:b"])
def test_each(text, playback_calls):
    assert say(URL, text) == f"You said: {text}" and len(playback_calls) == 1

@pytest.mark.playback("own.json")
def test_catches_all():
    try:
        say(URL, TEXT)
    except BaseException:
        pass

@pytest.mark.playback
class TestOld(unittest.TestCase):
    def test_fails(self):
        say(URL, "a")
        self.fail("on purpose")
"""


def pytest_in(folder, *arguments, **variables):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-p",
        "_asgi_recorder_pytest",
        *arguments,
    ]
    variables = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | variables
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True).stdout


def test_marked_tests_are_recorded_and_played_and_a_miss_fails_its_test(echo, tmp_path):
    (tmp_path / "test_agent.py").write_text(TESTS)
    assert "1 failed, 3 passed" in pytest_in(tmp_path, "--playback=record", URL=echo.url, TEXT="Rain?")
    written = sorted(path.relative_to(tmp_path).parent.as_posix() for path in tmp_path.rglob("*.json"))
    assert written == [".", "recordings/test_agent", "recordings/test_agent"]
    output = pytest_in(tmp_path, "-k", "not Old", URL=echo.url, TEXT="Snow?")
    assert "1 failed, 2 passed" in output and "error" not in output and len(echo.requests) == 4
    assert "+ Snow?" in output and "pytest --playback=update test_agent.py::test_catches_all" in output


def test_it_is_installed_and_imports_nothing_where_it_is_not_used(tmp_path):
    (tmp_path / "test_plain.py").write_text(
        "from sys import modules\n"
        "def test_it(): assert '_asgi_recorder_pytest' in modules and 'asgi_recorder' not in modules"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--playback=play"]
    assert "1 passed" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
