"""The database's tests again, on the SQLite from before 3.31 that `.ci/run` installs."""

import os
import subprocess
import sys

import psutil

from tests.support.parts import ROOT, missing

OLD = ROOT / ".tools/sqlite3.30/lib/libsqlite3.so.0"
TESTS = (
    "sqlite/test_format.py",
    "sqlite/test_the_file.py",
    "test_backends.py::test_every_filter_selects_and_adds_up_what_matches[database]",
    "test_backends.py::test_the_stats_of_many_records_are_exact_before_and_after_tidying_and_deleting[database]",
    "sqlite/test_reading.py::test_a_subscriber_is_told_what_another_worker_has_deleted",
    "sqlite/test_writing.py::test_bytes_that_are_not_text_read_back",
    "sqlite/test_writing.py::test_deleted_text_has_gone_when_the_reply_comes_though_its_history_stays",
    "sqlite/test_failures.py::test_a_file_that_cannot_be_used_is_left_as_it_is",
    "sqlite/test_failures.py::test_delete_makes_room_on_a_disk_that_is_full_to_the_last_block",
    "test_database_conversations.py::test_a_file_that_is_locked_for_writing_is_linked_all_the_same",
)


def test_they_pass():
    import sqlite3  # noqa: F401

    usual = [one.path for one in psutil.Process().memory_maps() if "libsqlite3" in one.path] if OLD.exists() else []
    if not usual:
        missing("an old SQLite, or a Python that loads SQLite as a library,")
    # Python's module also needs `sqlite3_deserialize`, which the old one lacks and nothing here calls.
    env = os.environ | {"LD_PRELOAD": f"{OLD} {usual[0]}", "SEEDS": "1"}

    def python(*arguments):
        result = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
        return result.stdout

    assert python("-c", "import sqlite3; print(sqlite3.sqlite_version)") == "3.30.1\n"
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "not url", *(f"tests/store/{test}" for test in TESTS))
