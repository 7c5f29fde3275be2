"""A request as a command for a POSIX shell. Recorded text is in single quotes or comments, with no controls."""

import re
import shlex

from asgi_recorder._exports import figures, resend
from asgi_recorder._exports.printable import one_line
from asgi_recorder._record.record import Stored

_MAX_ARGUMENT_BYTES = 100_000  # Linux refuses an argument of 128 KiB; a shell's own printf takes any size
_NOT_PLAIN = re.compile(rb"[^\n\x20-\x5b\x5d-\x7e]")


def command(stored: Stored, cause: Stored | None, base_url: str) -> bytes:
    record = stored.to_record()
    method = resend.method_of(record)
    lines = ["curl " + "--no-buffer " * record.streamed + shlex.quote(resend.url_of(record, base_url))]
    if method != ("POST" if stored.request else "GET"):
        lines.append("--head" if method == "HEAD" else f"--request {method}")
    lines += [f"--header {shlex.quote(f'{name}: {value}')}" for name, value in resend.headers_of(record).items()]
    # curl leaves out a header that has no value, so the command works with or without a key.
    name, prefix = resend.key_header(record)
    lines.append(f'--header "{name}:${{API_KEY:+ {prefix}$API_KEY}}"')

    data = resend.body_of(record, stored.request)
    body = data.decode(errors="replace")
    flat = body.replace("\n", "")
    if len(data) > _MAX_ARGUMENT_BYTES or one_line(flat) != flat or body.encode() != data:
        escaped = _NOT_PLAIN.sub(lambda found: b"\\\\" if found[0] == b"\\" else b"\\0%03o" % found[0][0], data)
        lines[0] = f"printf %b {shlex.quote(escaped.decode())} | {lines[0]}"
        lines.append("--data-binary @-")
    elif body:
        lines.append(f"--data-raw {shlex.quote(body)}")

    missing = resend.what_is_missing(record)
    comments = f"# This is not the whole request, as {missing}.\n" if missing else ""
    for name, value in figures.cause_of(record, cause) if cause else ():
        comments += f"# {name}: {one_line(value)}\n"
    if stored.fields().get("partial_run"):
        comments += "# Some of its run is not stored.\n"
    if record.signed:
        comments += f"# As it was sent, {resend.SIGNED}. Set API_KEY to a Bedrock API key.\n"
    return (comments + " \\\n  ".join(lines) + "\n").encode()
