"""`run` as a process: its signals, terminal, pipes and exit code, what it says, and what it leaves behind."""

import json
import os
import pty
import re
import shlex
import signal
import subprocess
import tempfile
from pathlib import Path

import httpx2
import pytest

from tests.cli.support import COMMAND, Terminal
from tests.media.support import asking, b64, image_url, png
from tests.run.network import RUN, curl
from tests.run.provider import LOCAL
from tests.support.asgi import CHAT, FEED, host, question
from tests.support.parts import program
from tests.support.servers import free_port, serve, wait_until


def test_the_summary_is_of_this_run_and_its_command_lists_it(shell):
    del shell.env["ASGI_RECORDER_COST"]
    turns = [{"role": "user", "content": "first"}, {"role": "assistant", "content": "hello"}]
    second = curl("", messages=[*turns, {"role": "user", "content": "second"}])
    with shell.started(
        *RUN, "--save", "saved.jsonl", "sh", "-c", f"echo; read go; {curl('first')}; {second}"
    ) as process:
        process.stdout.readline()
        assert " 1 call; " in shell.run("sh", "-c", curl("another run, meanwhile"))[1]
        err = process.communicate("\n", 60)[1]
    assert f"recording to {shell.database}\n" in err and "open them with: asgi-recorder view\n" in err
    assert "2 calls; tokens: 4,000 input (0% cached), 20 output; cost $0.0102; 1 cache miss\n" in err
    listing = shlex.split(re.search("or list them: (.*)", err)[1])
    assert (len(shell.direct(*COMMAND, *listing[1:])[0].splitlines()), len(shell.records())) == (2, 3)
    saved = [json.loads(line) for line in (shell.folder / "saved.jsonl").read_text().splitlines()]
    assert [(one["direction"], one["upstream"], "transport" in one) for one in saved] == [
        ("outbound", "api.openai.com:443", False)
    ] * 2


@pytest.mark.parametrize("variables", [{}, {"ASGI_RECORDER_KEEP_MEDIA": "false"}])
def test_media_is_kept_unless_that_is_turned_off(shell, variables):
    shell.env |= variables
    shell.run("sh", "-c", curl("", messages=json.loads(asking(image_url(png())))["messages"]))
    assert (b64(png()) in shell.direct(*COMMAND, "export", "--file", shell.database, "--format", "html")[0]) != bool(
        variables
    )


def test_a_run_removes_nothing_of_other_runs(shell):
    shell.run("sh", "-c", f"{curl('a')}; {curl('b')}")
    shell.env |= {"ASGI_RECORDER_MAX_AGE": "0.001", "ASGI_RECORDER_MAX_RECORDS_PER_MODEL": "1"}
    shell.run("sh", "-c", curl("c"))
    assert shell.texts() == ["a", "b", "c"]


def test_with_no_database_the_dashboard_is_served_and_nothing_is_left(shell):
    port, pipes = free_port(), dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with serve(host(), lifespan="off") as url, tempfile.TemporaryDirectory() as shell.env["TMPDIR"]:
        command = [*RUN, "--database", "none", "--port", str(port), "sh", "-c", f"{curl('hi', url)}; echo; read go"]
        with subprocess.Popen(command, env=shell.env, cwd=shell.folder, text=True, **pipes) as process:
            link, file = re.fullmatch(r".* is at (\S+) \(its token is in (\S+)\)\n", process.stderr.readline()).groups()
            token = Path(file).read_text().strip()
            assert link == f"http://127.0.0.1:{port}{FEED}/ui" and "hello" in process.stdout.readline()
            with httpx2.Client(trust_env=False) as client:
                feed, login = link.removesuffix("/ui"), {"authorization": f"Bearer {token}"}
                assert (client.get(link).status_code, client.get(feed).status_code) == (200, 401)
                assert len(client.get(feed, headers=login).json()[0]["records"]) == 1
                assert client.post(f"http://127.0.0.1:{port}{CHAT}", content=question()).status_code == 404
                with client.stream("GET", f"{feed}/stream", headers=login):
                    process.stdin.write("\n")
                    process.stdin.flush()
                    assert process.wait(60) == 0
            assert [line.split()[1] for line in process.stderr] == ["watching", "1", "they"]
        assert not os.listdir(shell.env["TMPDIR"]) and not os.listdir(shell.folder) and not os.listdir(shell.home)


def test_a_process_that_outlives_the_command_keeps_its_network_and_then_nothing_is_left(shell):
    slow = curl("under way", "https://api.openai.com", "--no-buffer", user="slow")
    shell.write("daemon.sh", f"{slow} >slow; {curl('later')} >later; {curl('later', LOCAL)} >>later")
    start = "touch slow; setsid sh daemon.sh </dev/null >/dev/null 2>&1 & until [ -s slow ]; do sleep 0.01; done"
    with tempfile.TemporaryDirectory() as shell.env["TMPDIR"]:
        said = shell.run("sh", "-c", start)[1]  # which also shows that no pipe is held open
        assert "1 call (1 disconnected)" in said and "keeps its network" in said
        assert not shell.database.with_name("records.db-wal").exists()
        (shell.network.folder / "go").touch()
        wait_until(lambda: not os.listdir(shell.env["TMPDIR"]))
    assert "and the rest" in (shell.folder / "slow").read_text()
    assert ((shell.folder / "later").read_text().count("hello"), shell.texts()) == (2, ["under way"])


def test_a_daemon_that_hides_its_variables_keeps_its_network_too(shell):
    script = f"""
import ctypes, os, time
if not os.fork():
    start, end = map(int, open("/proc/self/stat").read().split()[49:51])
    variables = dict(os.environ)
    ctypes.memset(start, 0, end - start)  # as setproctitle does
    os.closerange(0, 3)
    open("ready", "w")
    while not os.path.exists("go"):
        time.sleep(0.01)
    os.execve("/bin/sh", ["sh", "-c", {curl("later", "https://api.openai.com", "-o", "later")!r}], variables)
while not os.path.exists("ready"):
    time.sleep(0.01)
"""
    assert "keeps its network" in shell.run("python", "-c", script)[1]
    shell.write("go", "")
    wait_until((shell.folder / "later").exists)


def test_the_other_end_of_a_pipe_learns_when_the_program_closes_it(shell):
    with shell.started(*RUN, "sh", "-c", "echo out; exec >&-; read go; exit 5") as process:
        assert process.stdout.read() == "out\n" and process.poll() is None
        process.stdin.close()
        assert process.wait(60) == 5
    assert shell.direct("sh", "-c", f"yes | {shlex.join(RUN)} cat | head -1")[0] == "y\n"


REPORT_SIGNALS = """
import os, signal, sys
wanted = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2]
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print(os.getpid(), signal.getsignal(signal.SIGHUP) == signal.SIG_IGN, flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGUSR2:
    print(signal.Signals(number).name, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_each_signal_arrives_once_and_a_death_by_signal_is_repeated(shell):
    with shell.started("nohup", *RUN, "python", "-I", "-c", REPORT_SIGNALS) as process:
        assert process.stdout.readline().endswith(" True\n")
        for send in (os.killpg, os.kill):
            for number in (signal.SIGINT, signal.SIGTERM):
                send(process.pid, number)
                assert process.stdout.readline() == f"{number.name}\n"
                process.send_signal(signal.SIGUSR1)  # a second copy would come before this
                assert process.stdout.readline() == "SIGUSR1\n"
        process.send_signal(signal.SIGUSR2)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, out) == (-signal.SIGKILL, "") and "no model calls" in err


def test_killing_run_kills_the_program(shell):
    with shell.started(*RUN, "python", "-I", "-c", REPORT_SIGNALS) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGUSR1)  # `run` passes it on once it has finished starting the program
        assert process.stdout.readline() == "SIGUSR1\n"
        process.kill()
        assert process.communicate(timeout=30)[0] == ""  # the pipe ends only when the program has


def test_in_a_shell_the_program_has_the_terminal_and_its_job_control(shell):
    (shell.folder / "screen.py").write_text("""
import os
print("terminal:", all(map(os.isatty, (0, 1, 2))), os.tcgetpgrp(0) == os.getpgrp())
while True:
    print("read", input().upper())
""")
    ours, theirs = pty.openpty()
    bash = [program("setsid"), "--ctty", program("bash"), "--norc", "--noediting", "+o", "history", "-i"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(bash, cwd=shell.folder, env=shell.env, **streams) as process:
        os.close(theirs)
        screen = Terminal(process, ours)
        try:
            for keys, shown in (
                (shlex.join([*RUN, "--", "python", "-I", "screen.py"]) + "\n", "terminal: True True"),
                ("one\n", "read ONE"),
                ("\x1a", "Stopped"),
                ("fg\ntwo\n", "read TWO"),
                ("\x03", "no model calls"),
                ("echo code $?\n", "code 130"),
            ):
                os.write(ours, keys.encode())
                screen.expect(shown)
        finally:
            process.send_signal(signal.SIGHUP)
    assert screen.text.count("KeyboardInterrupt") == screen.text.count("/ui#token=") == 1


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--", "no-such-program"], 127, "no-such-program: command not found."),
        (["--", "./notes"], 126, "./notes: cannot be run: permission denied."),
        (["--", "./"], 126, "cannot be run"),
        (["--intercept", "https://a.example/v1", "true"], 2, "--intercept takes a host or a glob"),
        ([], 2, "Missing argument"),
        (["--database", "notes", "--", "true"], 2, "notes cannot be used"),
        (["--database", "none", "--save", ".", "--", "true"], 2, "--save cannot be written"),
    ],
)
def test_a_mistake_gets_one_line(shell, arguments, code, words):
    shell.write("notes", "not a database, and not a program")
    out, err = shell.run(*arguments, code=code)
    assert (out, err.count("\n")) == ("", 1) and words in err
