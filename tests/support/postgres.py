"""A real PostgreSQL and PgBouncer on loopback, which a test may kill, pause and start again.

Both refuse to run as root. They then run as `nobody`, who may not be able to enter pytest's folders or the repository.
"""

import atexit
import contextlib
import functools
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import psycopg

from tests.support.parts import ROOT, missing, program
from tests.support.servers import free_port, wait_until

USER, PASSWORD = "recorder", "pa55-w0rd"
"""A role that may create nothing but in the databases that it owns."""

_AS_USER = {"user": "nobody", "group": "nogroup", "extra_groups": []} if os.geteuid() == 0 else {}
_FOR_TESTS = {"fsync": "off", "shared_buffers": "32MB"}


def temporary_folder():
    folder = Path(tempfile.mkdtemp(prefix="asgi-recorder-postgres-"))
    if _AS_USER:
        shutil.chown(folder, _AS_USER["user"])
    return folder


@functools.cache
def programs():
    """Their folder: conda-forge's in `.tools`, Debian's, or one on PATH."""
    folders = [ROOT / ".tools/postgresql/bin", *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)]
    found = shutil.which("initdb", path=os.pathsep.join([*map(str, folders), os.environ.get("PATH", "")]))
    folder = Path(found or missing("PostgreSQL")).resolve().parent
    if _AS_USER and not all(parent.stat().st_mode & 0o001 for parent in folder.parents):
        copy = temporary_folder()
        atexit.register(shutil.rmtree, copy)
        folder = shutil.copytree(folder.parent, copy / "postgresql", symlinks=True) / "bin"
    return folder


class Postgres(contextlib.ExitStack):
    def __init__(self, folder=None, settings=_FOR_TESTS):
        """A `folder` is kept, and may have the data of an earlier start."""
        super().__init__()
        self.folder, self.port, self._names = folder or temporary_folder(), free_port(), itertools.count()
        if not folder:
            self.callback(shutil.rmtree, self.folder)
        elif _AS_USER:
            shutil.chown(folder, _AS_USER["user"])
        own = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": self.folder}
        self._flags = [f"--{name}={value}" for name, value in (own | settings).items()]
        if is_new := not (self.folder / "data").exists():
            login = ("--username=admin", "--auth-local=trust", "--auth-host=scram-sha-256")
            command = [programs() / "initdb", "data", *login, "--encoding=UTF8", "--locale=C", "--no-sync"]
            subprocess.run(command, cwd=self.folder, check=True, capture_output=True, **_AS_USER)
        self.start()
        self.callback(self.stop)
        if is_new:
            self.as_admin(f"CREATE ROLE {USER} LOGIN PASSWORD '{PASSWORD}'")

    def start(self):
        with (self.folder / "log").open("a") as log:
            command = [programs() / "postgres", "-D", "data", *self._flags]
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log, **_AS_USER)
        wait_until(self._is_ready, timeout=120)

    def stop(self):
        """At once, with no wait for its sessions."""
        if self.process.poll() is None:
            self.resume()
            self.process.send_signal(signal.SIGINT)
            self.process.wait()

    def kill(self):
        self.pause()
        processes = self._send(signal.SIGKILL)
        self.process.wait()
        wait_until(lambda: not any(map(_is_running, processes)))

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)  # first, so that it starts no other process
        self._send(signal.SIGSTOP)

    def resume(self):
        self._send(signal.SIGCONT)

    def url_of(self, name, user=USER):
        return f"postgresql://{user}:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def new_database(self, options=""):
        """Its URL."""
        self.as_admin(f"CREATE DATABASE {(name := f'test{next(self._names)}')} OWNER {USER} {options}")
        return self.url_of(name)

    def as_admin(self, statement, database="postgres"):
        place = {"host": str(self.folder), "port": self.port, "user": "admin", "dbname": database}
        with psycopg.connect(**place, autocommit=True) as db:
            return cursor.fetchall() if (cursor := db.execute(statement)).description is not None else None

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def _is_ready(self):
        assert self.process.poll() is None, f"the server ended:\n{self.log}"
        with contextlib.suppress(psycopg.OperationalError):
            return self.as_admin("SELECT 1")

    def _send(self, number):
        processes = [parent := psutil.Process(self.process.pid), *parent.children()]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return processes


def _is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


@functools.cache
def shared_server():
    """One for each process. A test that harms it starts its own."""
    atexit.register((server := Postgres()).close)
    return server


@contextlib.contextmanager
def fresh_database():
    """Yields its URL."""
    url = (server := shared_server()).new_database()
    yield url
    server.as_admin(f"ALTER DATABASE {name_of(url)} ALLOW_CONNECTIONS false")
    server.as_admin(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name_of(url)}'")


def name_of(url):
    return url.rpartition("/")[2]


def query(url, statement, *parameters):
    with psycopg.connect(url, autocommit=True) as db:
        return (
            cursor.fetchall() if (cursor := db.execute(statement, parameters or None)).description is not None else None
        )


def all_text(url):
    """Of every row of every table, with the text in binary columns."""
    columns = query(
        url,
        """SELECT table_name, column_name, data_type FROM information_schema.columns JOIN pg_tables
        ON (schemaname, tablename) = (table_schema, table_name) WHERE schemaname = 'asgi_recorder'""",
    )
    texts = [
        f"""SELECT {f"encode({name}, 'escape')" if kind == "bytea" else f"{name}::text"} COLLATE "C"
        FROM asgi_recorder.{table}"""
        for table, name, kind in columns
    ]
    return " ".join(text for (text,) in query(url, " UNION ALL ".join(texts)) if text)


@contextlib.contextmanager
def pgbouncer(server, url, connections):
    """Yields the URL of the same database behind it, in transaction mode."""
    folder, port = temporary_folder(), free_port()
    (folder / "users").write_text(f'"{USER}" "{PASSWORD}"\n')
    (folder / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={server.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_file = users\n"
        f"auth_type = scram-sha-256\npool_mode = transaction\ndefault_pool_size = {connections}\n"
        "server_reset_query_always = 1\n"
    )
    pooled = url.replace(f":{server.port}/", f":{port}/")

    def is_ready():
        with contextlib.suppress(psycopg.OperationalError):
            return query(pooled, "SELECT 1")

    with subprocess.Popen([program("pgbouncer"), "--quiet", "pgbouncer.ini"], cwd=folder, **_AS_USER) as process:
        try:
            wait_until(is_ready)
            yield pooled
        finally:
            process.kill()
            shutil.rmtree(folder)
