"""JSON Lines, the stored format: one record a line, each with the format's version and its group's `config`.

Every line stands alone, so files can be appended to, joined and cut.
"""

from asgi_recorder._common import jsonlib
from asgi_recorder._exports.figures import Json
from asgi_recorder._exports.printable import printable_json
from asgi_recorder._record.record import JSONL_VERSION, Stored


def line(stored: Stored, cause: Stored | None = None) -> bytes:
    config = b',"config":' + stored.config if stored.config else b""
    request = b',"cause_request":' + jsonlib.dumps(request_json(cause)) if cause else b""
    return printable_json(b'%s%s%s,"format_version":%d}\n' % (stored.to_json()[:-1], config, request, JSONL_VERSION))


def request_json(request: Stored) -> Json:
    """It lacks `request`, so that it cannot be taken for a record where its line is torn."""
    fields: Json = jsonlib.loads_exact(request.to_json().decode())
    return {name: value for name, value in fields.items() if name not in ("request", "response")}
