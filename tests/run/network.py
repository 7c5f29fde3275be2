"""A network with loopback alone, in which the providers' names lead to the mock, and a user's shell in it."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from asgi_recorder import Record
from tests.cli.support import COMMAND
from tests.run.provider import HOSTS
from tests.support.parts import ROOT, missing, program

KEY = "sk-proj-0123456789abcdefghij"
RUN = (str(Path(sys.executable).with_name("asgi-recorder")), "run")


class Network:
    def __init__(self, folder, pid):
        self.folder, self.company_ca = folder, str(folder / "company.pem")
        self.enter = [program("nsenter"), "--target", str(pid), "--user", "--net", "--mount", "--preserve-credentials"]

    def take_seen(self):
        """The requests that the mock has got since the last call."""
        file = self.folder / "seen.jsonl"
        lines = file.read_text().splitlines() if file.exists() else []
        file.unlink(missing_ok=True)
        return [json.loads(line) for line in lines]


@contextlib.contextmanager
def private_network(folder, has_mock=True):
    """Without the mock, nothing listens in it, and no name but `localhost` is known."""
    hosts, names = folder / "hosts", HOSTS if has_mock else {}
    hosts.write_text("127.0.0.1 localhost\n" + "".join(f"{address} {name}\n" for name, address in names.items()))
    last = 'exec "$3" -m tests.run.provider "$4"' if has_mock else "echo ready && exec cat"
    steps = f'"$1" link set lo up && "$5" --bind "$2" /etc/hosts && {last}'
    program("curl")  # many of the commands that are run in it are curl
    alone = [program("unshare"), "--map-root-user", "--net", "--mount"]
    if subprocess.run([*alone, "true"], capture_output=True).returncode:
        missing("the right to make a network namespace", "Run the tests as root, on Linux")
    command = [*alone, "sh", "-c", steps, "sh", program("ip"), hosts, sys.executable, folder, program("mount")]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as mock:
        assert b"ready" in mock.stdout.readline()
        yield Network(folder, mock.pid)


class Shell:
    """It has only made-up keys, and trusts the mock as a company's machines trust its CA."""

    def __init__(self, network, folder):
        self.network, self.folder, self.home = network, folder / "work", folder / "home"
        self.database = self.home / ".local/state/asgi-recorder/records.db"
        self.folder.mkdir(parents=True)
        self.home.mkdir()
        self.env = {"HOME": str(self.home), "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        self.env |= dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"), network.company_ca)
        self.env |= {"OPENAI_API_KEY": KEY, "ASGI_RECORDER_COST": "false"}  # list prices load slowly
        network.take_seen()
        (network.folder / "go").unlink(missing_ok=True)

    def write(self, name, text):
        (self.folder / name).write_text(text)
        return name

    @contextlib.contextmanager
    def started(self, *command, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | {"text": True}
        inside = [*self.network.enter, program("env"), f"--chdir={self.folder}", *map(str, command)]
        with subprocess.Popen(inside, env=self.env, start_new_session=True, **pipes | options) as process:
            try:
                yield process
            finally:
                process.kill()

    def direct(self, *command, code=0):
        """Its output and its errors. `None` is any code but 0."""
        with self.started(*command) as process:
            out, err = process.communicate(timeout=200)
        assert process.returncode == code or (code is None and process.returncode), out + err
        return out, err

    def run(self, *arguments, code=0):
        return self.direct(*RUN, *arguments, code=code)

    def both(self, *command, flags=(), code=0):
        """Runs it direct and under `run`, with the same output and the same requests. Returns what `run` said."""
        out, seen = self.direct(*command, code=code)[0], self.network.take_seen()
        out_under_run, said = self.run(*flags, "--", *command, code=code)
        self.out, self.seen = out_under_run, self.network.take_seen()
        assert (self.out, self.seen) == (out, seen)
        return said

    def cli(self, *arguments):
        """The JSON lines of a command that reads the default database."""
        command = [*COMMAND, *map(str, arguments), "--file", self.database]
        out = subprocess.run(command, capture_output=True, check=True).stdout
        return [json.loads(line) for line in out.splitlines()]

    def records(self):
        return [Record.from_dict(fields) for fields in self.cli("list")]

    def texts(self):
        return sorted(json.loads(record.request)["messages"][-1]["content"] for record in self.records())


class OfflineShell(Shell):
    """It has no key, and no roots but the usual ones."""

    def __init__(self, network, folder):
        super().__init__(network, folder)
        self.env = {name: self.env[name] for name in ("HOME", "PATH", "ASGI_RECORDER_COST")}


def chat(text, **more):
    return json.dumps({"model": "gpt-4o", "messages": [{"role": "user", "content": text}], **more})


def curl(text, server="https://api.openai.com", *flags, **more):
    """A shell's command."""
    command = ["curl", "-sS", *flags, f"{server}/v1/chat/completions", "-H", f"Authorization: Bearer {KEY}"]
    return shlex.join([*command, "-d", chat(text, **more)])
