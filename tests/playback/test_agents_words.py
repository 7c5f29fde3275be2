"""What a coding agent varies is known by its words around the value, and counts everywhere else."""

import pytest

from asgi_recorder import playback
from tests.playback.echo import say
from tests.playback.test_matching import plays

ENVIRONMENT = "<environment_context>\n  <cwd>{}</cwd>\n{}"
AGENT = "agentId: a{0} (use SendMessage with to: 'a{0}')\nduration_ms: {1}</usage>"
SKILLS = "<available_skills>\n<skill>{}</skill>\n<skill>{}</skill>\n</available_skills>"
COMMAND = '{{"chunk_id":"{0}{0}","wall_time_seconds":0.{0},"session_id":{0}00,"original_token_count":0,"output":"{1}"}}'


@pytest.mark.parametrize(
    ("recorded", "same", "other"),
    [
        (
            ENVIRONMENT.format("/srv/one", "/srv/one/a.txt"),
            ENVIRONMENT.format("/home/two", "/home/two/a.txt"),
            ENVIRONMENT.format("/home/two", "/home/two/b.txt"),
        ),
        (
            ENVIRONMENT.format("/srv/one", "/srv/one_more"),
            ENVIRONMENT.format("/home/two", "/srv/one_more"),
            ENVIRONMENT.format("/home/two", "/home/two_more"),
        ),
        (
            "Status:\n\nRecent commits:\n1234abc first\nat 1234abc",
            "Status:\n\nRecent commits:\n5678def first\nat 5678def",
            "Status:\n\nRecent commits:\n5678def first\nat 9999def",
        ),
        (AGENT.format("1" * 16, 150), AGENT.format("2" * 16, 7), AGENT.format("2" * 16, "none")),
        (SKILLS.format("a", "b"), SKILLS.format("b", "a"), SKILLS.format("b", "c")),
        (COMMAND.format(123, "ok"), COMMAND.format(456, "ok"), COMMAND.format(456, "no")),
        ("pid 1\nProcess Group PGID: 10", "pid 1\nProcess Group PGID: 20", "pid 2\nProcess Group PGID: 20"),
    ],
)
def test_only_the_value_may_differ(echo, file, recorded, same, other):
    with playback(file, "record"):
        say(echo.url, recorded)
    assert plays(file, same) and plays(file, other) is None
