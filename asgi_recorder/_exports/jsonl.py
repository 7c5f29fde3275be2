"""JSON Lines, the stored format: one record a line, each with the format's version and its group's `config`.

Every line stands alone, so files can be appended to, joined and cut.
"""

from asgi_recorder._exports.printable import printable_json
from asgi_recorder._record.record import JSONL_VERSION, Stored


def line(stored: Stored) -> bytes:
    config = b',"config":' + stored.config if stored.config else b""
    return printable_json(b'%s%s,"format_version":%d}\n' % (stored.to_json()[:-1], config, JSONL_VERSION))
