import argparse
import asyncio

from benchmarks import harness, observers

parser = argparse.ArgumentParser(prog="python -m benchmarks.observers", description=observers.__doc__)
parser.add_argument("--rounds", type=int, default=15)
parser.add_argument("--calls", type=int, default=observers.CALLS, help="from one flush to the next")
parser.add_argument("--peer", action="append", choices=observers.PEERS, help="only this one")
arguments = parser.parse_args()
print(harness.machine())
asyncio.run(observers.compare(arguments.rounds, arguments.calls, arguments.peer or observers.PEERS))
