"""The CPU that an observer adds to a streamed call of the `openai` SDK, until the call is on disk or at its collector.

The SDK takes several times what an observer adds, and a busy machine changes that by a third from one moment to the
next. So each observer has a process of its own, which makes each call twice in a row: with the observer's patches on,
and off. What it adds is the difference in the calling thread, all the CPU of the other threads, and a flush at the end
of the round. The rounds of all observers are interleaved, and each is scaled by the speed of its own bare calls.

The model and the collector are mocks in this process.
"""

import asyncio
import contextlib
import json
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import harness
from benchmarks.observers import mocks, traffic
from tests.support.parts import ROOT
from tests.support.servers import wait_until

OURS = "asgi-recorder"
PEERS = ("OpenInference", "OpenLLMetry", "Logfire", "Langfuse")
CALLS = 24
TARGET = 5

_ENVIRONMENT = ROOT / ".venv" / "observers"


class Cost(NamedTuple):
    """Seconds of CPU in one round."""

    bare: float
    in_caller: float
    in_others: float


class Observer:
    def __init__(self, name, process, folder, server):
        self.name, self._process, self._server = name, process, server
        self._database, self._log = folder / "calls.db", folder / "log"
        self._prefix = name.replace("-", "")
        self._observed = []
        self._rounds = 0

    async def round(self, case, calls):
        """By the name of its row. Our database links conversations after it has written their records."""
        self._rounds += 1
        self._observed += (ids := [f"{self._prefix}{self._rounds}x{number}" for number in range(1 + calls)])
        self._ask("call", case, self._rounds, ids)
        if self.name != OURS:
            return {self.name: self._ask("flush")}
        wait_until(lambda: self._count_on_disk() == len(self._observed))
        return {OURS: self._ask("wait"), f"{OURS}, with links": self._ask("flush")}

    def _ask(self, *command):
        print(json.dumps(command), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError(f"The process of {self.name} has ended:\n{self._log.read_text()}")
        return Cost(**json.loads(answer))

    def _count_on_disk(self):
        """`None` while the file is locked."""
        address = f"file:{self._database}?mode=ro"
        with (
            contextlib.suppress(sqlite3.OperationalError),
            contextlib.closing(sqlite3.connect(address, uri=True)) as db,
        ):
            return db.execute("SELECT count(*) FROM records").fetchone()[0]

    def check(self):
        """It has delivered the request and the reply of each call that it observed, and nothing of the others."""
        if self.name == OURS:
            command = sys.executable, "-m", "asgi_recorder", "export", "--file", self._database, "--format", "jsonl"
            delivered = traffic.marks_in(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        else:
            delivered = {mark for mark in self._server.collected if mark.id.startswith(self._prefix)}
        wanted = {traffic.Mark(side, id) for id in self._observed for side in traffic.SIDES}
        if delivered != wanted:
            raise RuntimeError(f"{self.name}: {len(wanted - delivered)} marks lost, {len(delivered - wanted)} too many")


def _install():
    uv, pins = (sys.executable, "-m", "uv", "--quiet"), Path(__file__).with_name("peers.txt")
    subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, _ENVIRONMENT], check=True)
    subprocess.run([*uv, "pip", "sync", "--python", _ENVIRONMENT, pins], check=True)


@contextlib.contextmanager
def _started(name, server):
    """With none of this shell's variables, so that no real key or collector is used."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        command = _ENVIRONMENT / "bin" / "python", Path(__file__).with_name("caller.py"), name, str(server.server_port)
        env = {"HOME": folder, "PYTHONPATH": str(ROOT), "PATH": os.defpath}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
        with subprocess.Popen(command, cwd=folder, env=env, **pipes) as process:
            yield Observer(name, process, Path(folder), server)


def _spread(values):
    low, middle, high = statistics.quantiles(values, n=4)
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def _report(case, calls, rounds_by_observer):
    rows = {name: [one[name] for one in rounds] for rounds in rounds_by_observer.values() for name in rounds[0]}
    bare = statistics.median(cost.bare for costs in rows.values() for cost in costs) * 1000 / calls
    added = {name: [(one.in_caller + one.in_others) / one.bare * bare for one in rows[name]] for name in rows}
    medians = {name: statistics.median(values) for name, values in added.items()}
    cheapest = min((name for name in rows if name in PEERS), key=medians.get)
    print(f"\n{case}: the call alone takes {bare:.1f} ms of CPU")
    print(f"| Observer | Adds, ms | Of that, in other threads | {cheapest} as a multiple (target {TARGET}) |")
    print("| --- | --- | --- | --- |")
    for name in sorted(rows, key=medians.get):
        in_others = statistics.median(one.in_others / one.bare * bare for one in rows[name])
        ratio = "" if name in PEERS else f"{medians[cheapest] / medians[name]:.1f}"
        print(f"| {name} | {_spread(added[name])} | {in_others:.2f} | {ratio} |", flush=True)


async def compare(rounds, calls, peers):
    await asyncio.to_thread(_install)
    print(f"\nObservers: medians and quartiles of {rounds} interleaved rounds of {calls} calls")
    with mocks.serving() as server, contextlib.ExitStack() as stack:
        observers = [stack.enter_context(_started(name, server)) for name in (OURS, *peers)]
        for case in traffic.CASES:
            runs = {observer.name: partial(observer.round, case, calls) for observer in observers}
            await harness.interleave(runs, 1)  # imports and caches
            costs = await harness.interleave(runs, rounds)
            for observer in observers:
                observer.check()
            _report(case, calls, costs)


async def main(arguments):
    await compare(arguments.rounds, CALLS, PEERS)
