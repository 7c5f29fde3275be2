"""A database's URL in the wrong place on a command line."""

import subprocess

import pytest

from tests.cli.support import COMMAND
from tests.support.parts import ROOT


@pytest.mark.parametrize(
    "arguments",
    [
        ["list", "postgresql://me:pa55 word@db/traffic"],
        ["postgresql://me:pa55\\word@db/traffic"],
        ["export", "--format=postgres://me@db/traffic?password=pa55"],
    ],
)
def test_an_error_that_quotes_it_leaves_out_the_password(arguments):
    result = subprocess.run([*COMMAND, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 2 and "me@db/traffic" in result.stderr and "pa55" not in result.stderr
