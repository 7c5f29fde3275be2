"""Takes the records of hooked processes into `run`'s recorder."""

import contextlib
import json
import os
import select
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asgi_recorder._cli.run import handover
from asgi_recorder._common import jsonlib
from asgi_recorder._dialects.providers import Sale
from asgi_recorder._recorder import Recorder
from asgi_recorder._records.record import Record, Stored
from asgi_recorder._runtime.log import logger

_MAX_PARENT_BYTES = 64
"""A socket's whole path may have about 100."""


@contextlib.contextmanager
def receiving(recorder: Recorder, plan: handover.Plan) -> Iterator[str]:
    """Yields the folder to name to the program. At the end, all that has been sent is taken in."""
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _MAX_PARENT_BYTES else "/tmp"
    with (
        tempfile.TemporaryDirectory(prefix="asgi-recorder-", dir=parent, ignore_cleanup_errors=True) as folder,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        Path(folder, handover.PLAN).write_text(json.dumps(plan), "ascii")
        listener.bind(address := os.path.join(folder, handover.SOCKET))
        listener.listen(socket.SOMAXCONN)
        stop, stopper = socket.socketpair()
        thread = threading.Thread(target=_receive, args=(recorder, listener, stop), daemon=True)
        thread.start()
        with stop, stopper:
            try:
                yield folder
            finally:
                Path(address).unlink(missing_ok=True)  # or a process that lives on could keep the thread busy
                stopper.send(b".")
                thread.join(2 * handover.SEND_SECONDS)


def _receive(recorder: Recorder, listener: socket.socket, stop: socket.socket) -> None:
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    poll.register(stop, select.POLLIN)
    while listener.fileno() in dict(poll.poll()):
        try:
            with listener.accept()[0] as connection, connection.makefile("rb") as stream:
                connection.settimeout(handover.SEND_SECONDS)
                data = stream.read()
            if data:
                _take(recorder, json.loads(data))
        except json.JSONDecodeError:
            logger.error("a record was lost: its process ended while it was sending it")
        except Exception as error:
            recorder._faults.report("internal", error)


def _take(recorder: Recorder, message: dict[str, Any]) -> None:
    if "log" in message:
        return logger.warning("%s", message["log"])
    record, prices = Record.from_dict(message["record"]), recorder._settings.build_context.billing.price_list
    if prices and message["price"] and record.cost is None and record.tokens:
        (models, *place), *rest = message["price"]
        cost = prices.cost(Sale(tuple(models), *place), *rest)
        # A reply that was fetched again has no tokens of its own.
        record.cost = cost and (round(cost, 12) if any(record.tokens.values()) else 0.0)
    stored = Stored.from_record(record, config=message["config"] and jsonlib.dumps(message["config"]))
    return recorder._capture.pipeline.accept_made(stored)
