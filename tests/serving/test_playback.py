"""`playback` serves a recording to the official SDKs."""

import contextlib
import re
import signal
import subprocess

import httpx2
import openai
import pytest

from tests.cli.support import COMMAND, numbered, write_records


@contextlib.contextmanager
def serving(file):
    with subprocess.Popen([*COMMAND, "playback", file, "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if "OPENAI_BASE_URL" in line)
            yield process, re.search(r"=(http://127\.0\.0\.1:\d+/v1)$", line)[1]
        finally:
            process.kill()


def test_it_answers_again_and_again_and_tells_a_miss_to_both_sides(tmp_path):
    def ask(text):
        return client.chat.completions.create(model="m1", messages=[{"role": "user", "content": text}])

    file = write_records(tmp_path / "export.jsonl", *numbered(3))
    with serving(file) as (process, url), openai.OpenAI(base_url=url, api_key="any") as client:
        assert [ask(f"question {number}").choices[0].message.content for number in (3, 1, 3)] == ["3", "1", "3"]
        with pytest.raises(openai.BadRequestError, match=r"\+ question 5"):
            ask("question 5")
        assert httpx2.get(f"{url}/files").status_code == 404
        page = {"origin": "http://site.example", "host": "site.example"}
        assert httpx2.post(f"{url}/chat/completions", headers=page).status_code == 403

        process.send_signal(signal.SIGINT)
        said = process.stderr.read()
        assert process.wait() == 130 and said.count("+ question 5") == 1 and "Traceback" not in said


def test_a_file_that_is_not_there_is_told_at_once(tmp_path):
    ended = subprocess.run([*COMMAND, "playback", tmp_path / "none.json"], capture_output=True, text=True, timeout=60)
    assert ended.returncode == 2 and "none.json does not exist" in ended.stderr
