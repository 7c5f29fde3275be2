"""`run`, with real programs. Every base URL is a mock's, so that no call can reach a provider."""

import contextlib
import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx2
import pytest

from asgi_recorder._cli.databases import read_database
from asgi_recorder._cli.run.variables import NAMES, bypassing_proxies, find_targets
from tests.cli.support import COMMAND, Terminal
from tests.support.asgi import CHAT, DONE, FEED, chunk, question, read_request
from tests.support.parts import ROOT, program
from tests.support.servers import free_port, serve

KEY = "sk-proj-0123456789abcdefghij"
CURL = 'curl -sS "$OPENAI_BASE_URL/chat/completions" -H "authorization: Bearer $OPENAI_API_KEY" -d '
PRELUDE = """
import os, subprocess, sys
import httpx2

HEADERS = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}

def body(text, **more):
    return {"model": "gpt-4o", "messages": [{"role": "user", "content": text}], **more}

def ask(text, url=None):
    url = url or os.environ["OPENAI_BASE_URL"]
    httpx2.post(url + "/chat/completions", json=body(text), headers=HEADERS, verify=False).raise_for_status()
"""


def curl(text):
    return CURL + shlex.quote(question(text, "gpt-4o").decode()) + " >/dev/null"


class Provider:
    """Reports 2,000 input tokens, none cached. A stream stays open after its first piece."""

    def __init__(self):
        self.seen = []

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        body = await read_request(receive)
        self.seen.append((scope["path"], dict(scope["headers"])))
        is_stream = b'"stream"' in body
        kind = b"text/event-stream" if is_stream else b"application/json"
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", kind)]})
        if is_stream:
            await send({"type": "http.response.body", "body": chunk("so far"), "more_body": True})
            await receive()
            return await send({"type": "http.response.body", "body": DONE})
        choice = {"index": 0, "message": {"role": "assistant", "content": "hello"}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 2000, "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": 0}}
        reply = {"object": "chat.completion", "model": "served", "choices": [choice], "usage": usage}
        await send({"type": "http.response.body", "body": json.dumps(reply).encode()})


@pytest.fixture(scope="module")
def provider():
    with serve(app := Provider()) as app.url:
        yield app


class Runs:
    def __init__(self, folder, url):
        self.folder, self.database = folder, folder / "state/asgi-recorder/records.db"
        dropped = (*NAMES, "ASGI_RECORDER_URL")
        self.env = {k: v for k, v in os.environ.items() if k not in dropped and not k.lower().endswith("_proxy")}
        self.env |= dict.fromkeys(("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL", "OLLAMA_HOST"), url)
        self.env |= {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": KEY, "PYTHONPATH": str(ROOT)}
        self.env |= {"XDG_STATE_HOME": str(folder / "state"), "ASGI_RECORDER_COST": "false"}  # list prices load slowly
        self.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def script(self, code, name="script.py"):
        (self.folder / name).write_text(PRELUDE + code)
        return name

    @contextlib.contextmanager
    def started(self, *arguments, before=(), **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | {"text": True}
        command = [*before, *COMMAND, "run", *map(str, arguments)]
        with subprocess.Popen(command, cwd=self.folder, env=self.env, start_new_session=True, **pipes | options) as one:
            try:
                yield one
            finally:
                one.kill()

    def __call__(self, *arguments, code=0):
        with self.started(*arguments) as process:
            out, err = process.communicate(timeout=120)
        assert process.returncode == code, err
        return out, err

    def records(self):
        return [stored.to_record() for stored in read_database(str(self.database), "", lambda share: None)]

    def texts(self):
        return sorted(json.loads(record.request)["messages"][-1]["content"] for record in self.records())


@pytest.fixture
def run(tmp_path, provider):
    provider.seen.clear()
    return Runs(tmp_path, provider.url)


def test_hooked_and_proxied_calls_are_recorded_once_alike_and_without_their_key(run, provider):
    del run.env["ASGI_RECORDER_COST"]
    script = run.script(f"""
print(os.environ["OPENAI_BASE_URL"], os.environ["PYTHONPATH"])
import requests
requests.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=body("hooked"), headers=HEADERS)
ask("hooked, but given the proxy", sys.argv[1])
os.system({curl("system")!r})
subprocess.run({curl("inherited")!r}, shell=True)
subprocess.run({curl("copied")!r}, shell=True, env=os.environ | {{"MORE": "1"}})
subprocess.run([sys.executable, "grandchild.py"], env=os.environ | {{"PYTHONPATH": {str(ROOT)!r}}})
subprocess.run(["env"], env={{"ONLY": "this"}})
os.execvpe("sh", ["sh", "-c", {curl("exec")!r}], dict(os.environ))
""")
    run.script("ask('grandchild'); print(os.environ['OPENAI_BASE_URL'])", "grandchild.py")
    run.env["PYTHONUNBUFFERED"] = "1"
    out, err = run("--save", "saved.jsonl", "--", "sh", "-c", f'python {script} "$OPENAI_BASE_URL"')

    assert out.splitlines() == [f"{provider.url}/v1 {ROOT}", f"{provider.url}/v1", "ONLY=this"]
    texts = ["copied", "exec", "grandchild", "hooked", "hooked, but given the proxy", "inherited", "system"]
    assert run.texts() == texts
    assert [headers[b"authorization"] for _, headers in provider.seen] == [f"Bearer {KEY}".encode()] * 7
    records = run.records()
    place = ("outbound", provider.url.removeprefix("http://"), CHAT, "completed", 0.0051)
    assert {(one.direction, one.upstream, one.url, one.state, one.cost) for one in records} == {place}
    assert len({record.instance for record in records}) == 3
    assert len((run.folder / "saved.jsonl").read_text().splitlines()) == 7
    assert not [file for file in run.folder.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
    assert f"recording to {run.database}\n" in err
    assert "7 calls; tokens: 14,000 input (0% cached), 70 output; cost $0.0357; 0 cache misses\n" in err
    assert "open them with: asgi-recorder view\n" in err


def test_the_summary_is_of_this_run_and_its_command_lists_it(run):
    turns = [{"role": "user", "content": "first"}, {"role": "assistant", "content": "hello"}]
    second = json.dumps({"model": "gpt-4o", "messages": [*turns, {"role": "user", "content": "second"}]})
    with run.started("--", "sh", "-c", f"echo; read go; {curl('first')}; {CURL}{shlex.quote(second)}") as process:
        process.stdout.readline()
        assert " 1 call; " in run("--", "sh", "-c", curl("another run, meanwhile"))[1]
        err = process.communicate("\n", 60)[1]
    assert re.search(r"2 calls; tokens: 4,000 input .*; 1 cache miss\n", err)
    listing = shlex.split(re.search("or list them: (.*)", err)[1])
    listed = subprocess.run([*COMMAND, *listing[1:]], env=run.env, capture_output=True, check=True).stdout
    assert (len(listed.splitlines()), len(run.records())) == (2, 3)


def test_no_record_is_lost_however_a_process_ends(run):
    script = run.script("""
import multiprocessing, signal

def in_child(work):
    if not (pid := os.fork()):
        work()
    os.waitpid(pid, 0)

def leave_open(text):
    client = httpx2.Client(base_url=os.environ["OPENAI_BASE_URL"], verify=False)
    response = client.send(client.build_request("POST", "/chat/completions", json=body(text, stream=True)), stream=True)
    kept.append(pieces := response.iter_bytes())
    next(pieces)

kept = []
if __name__ == "__main__":
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            pool.apply(ask, [method])
    in_child(lambda: (ask("killed" + "." * 1_000_000), os.kill(os.getpid(), signal.SIGKILL)))
    in_child(lambda: (leave_open("open at _exit"), os._exit(0)))
    leave_open("open at exit")
    sys.exit(7)
""")
    run("--", "python", script, code=7)
    assert [text.rstrip(".") for text in run.texts()] == ["fork", "killed", "open at _exit", "open at exit", "spawn"]
    assert ["so far" in record.response for record in run.records() if record.streamed] == [True, True]


def test_a_python_keeps_its_own_modules_and_one_without_the_package_uses_the_proxy(run, provider):
    (own := run.folder / "own").mkdir()
    (own / "sitecustomize.py").write_text("MARK = 'own'")
    (run.folder / "secrets.py").write_text("MARK = 'local'")
    marks = "import os, secrets, sitecustomize, sys\nprint(sitecustomize.MARK, secrets.MARK, file=sys.stdout)\n"
    (run.folder / "hooked.py").write_text(marks + "print(os.environ['OPENAI_BASE_URL'])")
    (own / "plain.py").write_text(f"""
import os, sitecustomize, sys, urllib.request
print(sitecustomize.MARK, [entry for entry in sys.path if "startup" in entry], "asgi_recorder" in sys.modules)
urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", {question("plain")!r}).read()
""")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", run.folder / "bare"], check=True)
    run.env["PYTHONPATH"] = f"{own}{os.pathsep}{ROOT}"  # the bare one finds the package, but not what that needs
    run.folder = own
    out, err = run("--", "sh", "-c", "python ../hooked.py; ../bare/bin/python plain.py")
    assert out.splitlines() == ["own local", f"{provider.url}/v1", "own [] False"]
    assert run.texts() == ["plain"]
    assert all(line.startswith("asgi-recorder: ") for line in err.splitlines())


def test_settings_reach_hooked_processes_and_logs_wait_for_the_end(run):
    (run.folder / "rules.py").write_text("""
def redact(record):
    if "fail" in record.request:
        raise KeyError("a prompt")
    record.request = record.request.replace("secret", "hidden")
    return record
""")
    run.env |= {"ASGI_RECORDER_REDACT": "rules:redact", "PYTHONPATH": f"{run.folder}{os.pathsep}{ROOT}"}
    script = run.script("""
ask("secret")
ask("fail")
os.mkdir("later")
open("later/httpx.py", "w").write("__version__ = '99.0'")
sys.path.insert(0, "later")
import httpx
""")
    commands = f"echo begin >&2; python {script}; {curl('secret')}; {curl('fail')}; echo end >&2"
    _, during, after = re.split("^(?:begin|end)\n", run("--", "sh", "-c", commands)[1], flags=re.MULTILINE)
    assert during == ""
    assert after.count("a record was lost (redact)") == 2 and "httpx 99.0 are not recorded" in after
    assert run.texts() == ["hidden", "hidden"]


def test_with_no_database_the_dashboard_is_served_and_nothing_is_left(run, provider):
    port = free_port()
    with tempfile.TemporaryDirectory() as run.env["TMPDIR"]:
        commands = f'{curl("hi")}; echo "$OPENAI_BASE_URL"; read go'
        with run.started("--database", "none", "--port", port, "--", "sh", "-c", commands) as process:
            link, token = re.fullmatch(r".* is at (\S+)#token=(\S+)\n", process.stderr.readline()).groups()
            proxy = process.stdout.readline().strip()
            assert link == f"http://127.0.0.1:{port}{FEED}/ui" and proxy.startswith("http://127.0.0.1:")
            with httpx2.Client(trust_env=False) as client:
                feed = link.removesuffix("/ui")
                assert (client.get(link).status_code, client.get(feed).status_code) == (200, 401)
                assert len(client.get(feed, headers={"authorization": f"Bearer {token}"}).json()[0]["records"]) == 1
                assert client.post(f"http://127.0.0.1:{port}{CHAT}").status_code == 404
                assert client.get(proxy, headers={"host": "page.example", "origin": "null"}).status_code == 403
                # A request that names another server still goes to the upstream.
                client.get(f"{proxy}/models", headers={"host": f"127.0.0.1:{port}"})
                assert [path for path, _ in provider.seen] == [CHAT, "/v1/models"]
                with client.stream("GET", f"{feed}/stream", headers={"authorization": f"Bearer {token}"}):
                    process.stdin.write("\n")
                    process.stdin.flush()
                    assert process.wait(60) == 0
            assert [line.split()[1] for line in process.stderr] == ["1", "they"]
        assert not os.listdir(run.env["TMPDIR"]) and not os.listdir(run.folder)


def test_if_it_saw_no_call_it_says_what_may_be_the_cause(run):
    run.env |= {"ANTHROPIC_BASE_URL": run.env["OLLAMA_HOST"] + "?key=1", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": "as given"}
    commands = 'curl -so /dev/null "$OPENAI_BASE_URL/models"; echo $AWS_ENDPOINT_URL_BEDROCK_RUNTIME; exit 3'
    out, err = run("sh", "-c", commands, code=3)
    assert out == "as given\n"
    for words in ("no model calls were seen", "ANTHROPIC_BASE_URL was not redirected", "1 request passed the proxy"):
        assert words in err


REPORT_SIGNALS = """
import os, signal, sys
wanted = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2]
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print(os.getpid(), signal.getsignal(signal.SIGHUP) == signal.SIG_IGN, flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGUSR2:
    print(signal.Signals(number).name, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_each_signal_arrives_once_and_a_death_by_signal_is_repeated(run):
    with run.started("--", "python", "-I", "-c", REPORT_SIGNALS, before=["nohup"]) as process:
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


def test_killing_run_kills_the_program(run):
    command = ("--", "python", "-I", "-c", REPORT_SIGNALS)
    with tempfile.TemporaryDirectory() as run.env["TMPDIR"], run.started(*command) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGUSR1)  # `run` passes it on once it has finished starting the program
        assert process.stdout.readline() == "SIGUSR1\n"
        process.kill()
        assert process.communicate(timeout=30)[0] == ""  # the pipe ends only when the program has


def test_in_a_shell_the_program_has_the_terminal_and_its_job_control(run):
    (run.folder / "screen.py").write_text("""
import os
print("terminal:", all(map(os.isatty, (0, 1, 2))), os.tcgetpgrp(0) == os.getpgrp())
while True:
    print("read", input().upper())
""")
    ours, theirs = pty.openpty()
    shell = [program("setsid"), "--ctty", program("bash"), "--norc", "--noediting", "+o", "history", "-i"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(shell, cwd=run.folder, env=run.env, **streams) as process:
        os.close(theirs)
        screen = Terminal(process, ours)
        try:
            for keys, shown in (
                (shlex.join([*COMMAND, "run", "--", "python", "-I", "screen.py"]) + "\n", "terminal: True True"),
                ("one\n", "read ONE"),
                ("\x1a", "Stopped"),
                ("fg\ntwo\n", "read TWO"),
                ("\x03", "a Python program is hooked"),
                ("echo code $?\n", "code 130"),
            ):
                os.write(ours, keys.encode())
                screen.expect(shown)
        finally:
            process.send_signal(signal.SIGHUP)
    assert screen.text.count("KeyboardInterrupt") == 1


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--", "no-such-program"], 127, "no-such-program: command not found."),
        (["--", "./notes"], 126, "./notes: cannot be run: permission denied."),
        (["--", "./"], 126, "cannot be run"),
        ([], 2, "Missing argument"),
        (["--database", "notes", "--", "true"], 2, "notes cannot be used"),
        (["--database", "none", "--save", ".", "--", "true"], 2, "--save cannot be written"),
    ],
)
def test_a_mistake_gets_one_line(cli, tmp_path, monkeypatch, arguments, code, words):
    monkeypatch.chdir(tmp_path)
    Path("notes").write_text("not a database, and not a program")
    result = cli("run", *arguments)
    assert (result.code, result.out, result.err.count("\n")) == (code, "", 1) and words in result.err


@pytest.mark.parametrize(
    ("environ", "name", "url"),
    [
        ({}, "OPENAI_BASE_URL", "https://api.openai.com/v1"),
        ({"ANTHROPIC_BASE_URL": ""}, "ANTHROPIC_BASE_URL", "https://api.anthropic.com"),
        ({}, "GOOGLE_VERTEX_BASE_URL", None),
        ({}, "OPENAI_API_BASE", None),
        ({"OPENAI_API_BASE": "http://own/v1"}, "OPENAI_API_BASE", "http://own/v1"),
        ({"OPENAI_API_BASE": "http://own/v1"}, "OPENAI_BASE_URL", None),
        ({"AZURE_OPENAI_ENDPOINT": "https://own"}, "OPENAI_BASE_URL", None),
        ({"OPENAI_BASE_URL": "https://user:password@own/v1"}, "OPENAI_BASE_URL", None),
        ({"OPENAI_BASE_URL": "https://bedrock-runtime.us-east-1.amazonaws.com/openai/v1"}, "OPENAI_BASE_URL", None),
        ({"ANTHROPIC_BEDROCK_BASE_URL": "http://own"}, "ANTHROPIC_BEDROCK_BASE_URL", None),
        ({"OLLAMA_HOST": "own"}, "OLLAMA_HOST", "http://own:11434"),
        ({"OLLAMA_HOST": ":1234"}, "OLLAMA_HOST", "http://127.0.0.1:1234"),
    ],
)
def test_where_a_variable_leads(environ, name, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert find_targets(environ, ("node",)).urls.get(name) == url


def test_a_variable_is_not_set_where_that_would_move_the_calls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(".env").write_text("# ANTHROPIC_BASE_URL=x\nexport OPENAI_BASE_URL=http://own/v1\n")
    assert find_targets({}, ("ollama", "serve")).left_alone == {
        "OPENAI_BASE_URL": "it is set in .env",
        "OLLAMA_HOST": "Ollama's server would listen there",
    }


@pytest.mark.parametrize(
    ("settings", "is_redirected"),
    [
        (None, False),
        ('{"security": {"auth": {"selectedType": ""}}}', False),
        ('{"security": {"auth": {\n  // "selectedType": "vertex-ai"\n}}}', False),
        ('{"$schema":"https://own/s.json","security":{"auth":{"selectedType":"gemini-api-key"}}}', True),
        ('\ufeff{"security": {"auth": {\r\n  "selectedType": "oauth-personal"\r\n}}}', True),
    ],
)
def test_gemini_cli_gets_a_base_url_only_with_a_saved_sign_in(settings, is_redirected, tmp_path, monkeypatch):
    def redirects(*command, **environ):
        return "GOOGLE_GEMINI_BASE_URL" in find_targets(environ, command).urls

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("gemini").touch(0o755)
    Path(".gemini").mkdir()
    if settings:
        Path(".gemini/settings.json").write_bytes(settings.encode())
    for command in (["gemini"], ["sh", "-c", "/opt/gemini -p hi"], ["npx", "@google/gemini-cli@latest"]):
        assert redirects(*command) is is_redirected
    assert redirects("./script", PATH=str(tmp_path)) is is_redirected
    assert not redirects("gemini", GEMINI_CLI_HOME=str(tmp_path / "other"))
    assert redirects("node", "gemini.js") and redirects("gemini", GOOGLE_GEMINI_BASE_URL="http://own")


def test_a_program_reaches_our_proxy_without_the_users():
    assert bypassing_proxies({"NO_PROXY": "own"}) == bypassing_proxies({"ALL_PROXY": "p", "NO_PROXY": "*"}) == {}
    changed = bypassing_proxies({"http_proxy": "p", "NO_PROXY": "own"})
    assert changed == {"NO_PROXY": "own,127.0.0.1", "no_proxy": "own,127.0.0.1"}
