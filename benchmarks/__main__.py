"""`scripts/bench [PART...]`: the recorder's benchmarks, or those that are named."""

import argparse
import asyncio
import logging

from benchmarks import (
    conversations,
    cost,
    dashboard,
    database,
    folding,
    harness,
    hooks,
    media,
    memory,
    observers,
    playback,
    postgres,
    prices,
    readers,
    runs,
    shared,
    sharing,
    sockets,
    stall,
)

PARTS = {
    "observers": observers.main,
    "cost": cost.main,
    "prices": prices.main,
    "hooks": hooks.main,
    "sockets": sockets.main,
    "playback": playback.main,
    "folding": folding.main,
    "stall": stall.main,
    "memory": memory.main,
    "readers": readers.main,
    "sharing": sharing.main,
    "media": media.main,
    "conversations": conversations.main,
    "runs": runs.main,
    "dashboard": dashboard.main,
    "redis": shared.main,
    "database": database.main,
    "postgres": postgres.main,
}

parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
parser.add_argument("--rounds", type=int, default=25)
parser.add_argument("--stack", action="append", choices=harness.STACKS)
parser.add_argument("--case", action="append", help="only the cost cases whose name holds this")
parser.add_argument("--requests", type=int, default=500_000, help="for the memory runs")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"no benchmark is called {', '.join(unknown)}")

logging.getLogger("asgi_recorder").setLevel(logging.ERROR)
print(harness.machine())
for part in arguments.parts or PARTS:
    asyncio.run(PARTS[part](arguments))
