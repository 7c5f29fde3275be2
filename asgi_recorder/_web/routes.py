"""The routes that ask `Reader` one question. Each parses its parameters, and sends the answer."""

from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from starlette.requests import Request

from asgi_recorder._common import jsonlib
from asgi_recorder._exports import FORMATS
from asgi_recorder._exports.resend import DEFAULT_ORIGIN, is_base_url
from asgi_recorder._reader.reader import Reader
from asgi_recorder._record.filters import BadParameter
from asgi_recorder._web.replies import count_headers, flag
from asgi_recorder._web.streaming import Reply, Writer
from asgi_recorder._wire import media_types

Route = Callable[[Reader, Request], Awaitable[Reply]]


async def _list(reader: Reader, request: Request) -> Reply:
    answer = await reader.listing(flag(request, "summary"))
    return Reply.of(answer, {"x-recorder-more": "true"} if answer.has_older else {})


async def _record(reader: Reader, request: Request) -> Reply:
    if flag(request, "media") and not flag(request, "summary"):
        return Reply.of_json(await reader.record_with_media(request.path_params["id"]))
    return Reply.of_json(await reader.record(request.path_params["id"], flag(request, "summary")))


async def _list_media(reader: Reader, request: Request) -> Reply:
    return Reply.of_json(jsonlib.dumps(await reader.list_media(request.path_params["id"])))


async def _media(reader: Reader, request: Request) -> Reply:
    if (format := request.query_params.get("format")) not in (None, "", "wav"):
        raise BadParameter("format", "must be wav, or left out")
    media_type, content = await reader.media(request.path_params["id"], number := request.path_params["n"])
    media_type, header = media_types.safe_type(media_type), b""
    if format and media_types.is_raw_audio(media_type):
        media_type, header = "audio/wav", media_types.wav_header(media_type, len(content))
    elif format and media_type != "audio/wav":
        raise BadParameter("format", "can make a WAV file only of raw PCM or G.711 audio")
    disposition = "inline" if media_types.can_be_shown(media_type) else "attachment"
    headers = {
        "content-type": media_type,
        "content-length": str(len(header) + len(content)),
        "content-disposition": f'{disposition}; filename="{media_types.file_name(media_type, number)}"',
        "content-security-policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'",
        "cross-origin-resource-policy": "same-origin",
    }

    async def produce(out: Writer) -> None:
        await out.write(header)
        await out.write(content)

    return Reply(produce, headers)


async def _turns(reader: Reader, request: Request) -> Reply:
    return Reply.of_json(await reader.turns(request.path_params["id"], flag(request, "settings")))


async def _changes(reader: Reader, request: Request) -> Reply:
    changes = await reader.changes(request.path_params["id"], request.query_params.get("against"))
    return Reply.of_json(jsonlib.dumps(changes))


async def _context(reader: Reader, request: Request) -> Reply:
    return Reply.of_json(jsonlib.dumps(await reader.context(request.path_params["id"])))


async def _findings(reader: Reader, request: Request) -> Reply:
    return Reply.of_json(jsonlib.dumps(await reader.findings()))


async def _conversations(reader: Reader, request: Request) -> Reply:
    return Reply.of(await reader.conversations(), {})


async def _conversation(reader: Reader, request: Request) -> Reply:
    with_turns, after = flag(request, "turns"), request.query_params.get("after")
    return Reply.of(await reader.conversation(request.path_params["id"], with_turns, after), {})


async def _runs(reader: Reader, request: Request) -> Reply:
    return Reply.of(await reader.runs(), {})


async def _run(reader: Reader, request: Request) -> Reply:
    if flag(request, "turns"):
        return Reply.of(await reader.run_with_turns(request.path_params["id"]), {})
    return Reply.of_json(jsonlib.dumps(await reader.run(request.path_params["id"])))


async def _export(reader: Reader, request: Request) -> Reply:
    if (format := FORMATS.get(request.query_params.get("format") or "jsonl")) is None:
        raise BadParameter("format", f"must be one of {', '.join(FORMATS)}")
    answer = await reader.export(format, _base_url(request), run := request.query_params.get("run") or None)
    name = "run" if run else "conversation" if any(request.query_params.getlist("conversation")) else "records"
    headers = {
        "content-type": format.content_type,
        "content-disposition": f'attachment; filename="{name}.{format.extension}"',
        # Were a browser to show a download in place, it would get no script and none of the feed's origin.
        "content-security-policy": "sandbox",
    }
    return Reply.of(answer, headers | count_headers(answer.records))


def _base_url(request: Request) -> str:
    """A record keeps no host, so unless the caller names one it is the host that the caller reached."""
    origin = f"{request.scope.get('scheme', 'http')}://{request.headers.get('host', '')}"
    base_url = request.query_params.get("base_url") or (origin if is_base_url(origin) else DEFAULT_ORIGIN)
    if not is_base_url(base_url):
        raise BadParameter("base_url", "must be an http or https URL with no user, query or fragment")
    # A record's path begins with the root path already.
    base_url, root = base_url.rstrip("/"), request.scope.get("root_path", "").rstrip("/")
    return base_url.removesuffix(root) if urlsplit(base_url).path.endswith(root) else base_url


QUESTIONS: dict[str, Route] = {
    "": _list,
    "export": _export,
    "conversations": _conversations,
    "conversations/{id}": _conversation,
    "runs": _runs,
    "runs/{id}": _run,
    "findings": _findings,
    "{id}": _record,
    "{id}/turns": _turns,
    "{id}/media": _list_media,
    "{id}/media/{n}": _media,
    "{id}/changes": _changes,
    "{id}/context": _context,
}
