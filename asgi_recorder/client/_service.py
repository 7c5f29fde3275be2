"""Where a feed is, what to send it and how to read its answers: all that the two clients share."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

import httpx2

from asgi_recorder._build.importers import NotARecord, read_record, unwrap
from asgi_recorder._common import jsonlib
from asgi_recorder._common.addresses import is_loopback
from asgi_recorder._common.failures import cause
from asgi_recorder._exports.resend import DEFAULT_ORIGIN, is_base_url
from asgi_recorder._record import unreached
from asgi_recorder._record.record import Record
from asgi_recorder._record.stats import counts_of
from asgi_recorder._runtime.token_file import read_token
from asgi_recorder.client._errors import ClientError, explanation

FEED_PATH = "/engines/requests"
_WHICH_URL = "Give the dashboard's link, which the service prints when it starts."

Parameters = list[tuple[str, str]]
Http = httpx2.Client | httpx2.AsyncClient


def checked_id(id: str) -> str:
    if not id.strip("./"):
        raise ValueError("id is empty")
    return id


def segment(id: str) -> str:
    return quote(checked_id(id), safe="")


def largest_first(calls: list[dict[str, Any]], sort: str) -> list[dict[str, Any]]:
    """Of records or steps, as the feed sorts: unknown figures last, and of equal ones the newest first."""

    def rank(call: dict[str, Any]) -> tuple[float, float]:
        counts = counts_of(call.get("tokens"))
        figures = [counts["input"], counts["output"]] if sort == "tokens" else [call.get(sort)]
        known = [figure for figure in figures if isinstance(figure, int | float)]
        return sum(known) if known else -1, _start_of(call)

    return sorted(calls, key=rank, reverse=True)


def _start_of(fields: dict[str, Any]) -> float:
    """Docker Model Runner's records have only a `timestamp`."""
    start = fields.get("started_at") or fields.get("timestamp")
    return start if isinstance(start, int | float) else 0


class Service:
    def __init__(self, url: str | None, token: str | None) -> None:
        url = (url or os.environ.get("ASGI_RECORDER_URL") or DEFAULT_ORIGIN).strip()
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self.origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
            if not is_base_url(self.origin + parts.path):
                raise ValueError
        except ValueError:
            raise ValueError(f"url must be an http or https URL, such as {DEFAULT_ORIGIN}") from None
        self.is_local = is_loopback(parts.hostname or "")
        # The dashboard's link, as it was logged, will do for a URL.
        token = token or parse_qs(parts.fragment).get("token", [""])[0] or unquote(parts.password or "")
        variable = os.environ.get("ASGI_RECORDER_TOKEN", "").strip()
        token = token or (variable if variable.lower() != "none" else None) or (read_token() if self.is_local else None)
        self.headers = {b"accept": b"application/json", b"user-agent": b"asgi-recorder-client"}
        if token := (token or "").strip():
            if not token.isprintable():
                raise ValueError("token must be printable text")
            self.headers[b"authorization"] = b"Bearer " + token.encode()

        path = parts.path.rstrip("/")
        base = self.origin + path.removesuffix("/ui")
        self.candidates = [base + FEED_PATH, base + "/"]
        """A path may be a prefix of the service, or the feed's own. Only asking tells."""
        if not path:
            del self.candidates[1]
        elif base.endswith(FEED_PATH):
            self.candidates = [base]

    def request(self, http: Http, route: str, query: Parameters, **options: Any) -> httpx2.Request:
        return http.build_request("GET", self.url(route), params=(*query,), headers=self.headers, **options)

    def deletion(self, http: Http, filters: Parameters, is_dry_run: bool) -> httpx2.Request:
        """It may take as long as a scan of the whole store, so only connecting has a timeout."""
        query, timeout = (
            (*filters, *[("dry_run", "true")] * bool(is_dry_run)),
            httpx2.Timeout(http.timeout.connect, read=None),
        )
        return http.build_request("DELETE", self.url(), params=query, headers=self.headers, timeout=timeout)

    def deleted(self, response: httpx2.Response) -> tuple[int, list[str]]:
        """The number of records, and the places that were not reached."""
        if not (count := response.headers.get("x-recorder-count", "")).isdecimal():
            raise self.not_a_feed()
        return int(count), response.headers.get_list(unreached.HEADER, split_commas=True)

    def probe(self, http: Http) -> httpx2.Request | None:
        """What to send, and `settle` the answer to, while it is not known where the feed is."""
        return self.request(http, "", [("limit", "1"), ("summary", "true")]) if len(self.candidates) > 1 else None

    def settle(self, probe: httpx2.Response) -> None:
        is_feed = probe.status_code == 200 and probe.content.lstrip().startswith(b"[")
        if not is_feed and probe.status_code not in (200, 404, 405):
            raise self.refusal(probe, probe.content)
        self.candidates = self.candidates[:1] if is_feed else self.candidates[-1:]

    @property
    def base_url(self) -> str:
        """What stands before the service's own paths, as far as the feed's URL tells."""
        return self.url().removesuffix(FEED_PATH) if self.url().endswith(FEED_PATH) else self.origin

    def url(self, route: str = "") -> str:
        return f"{self.candidates[0].rstrip('/')}/{route}" if route else self.candidates[0]

    @contextmanager
    def reaching(self) -> Iterator[None]:
        try:
            yield
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise ClientError(f"Cannot reach {self.origin}: {cause(error)}.") from error
        except httpx2.RequestError as error:
            raise ClientError(f"The connection to {self.origin} failed: {cause(error)}.") from error

    def refusal(self, response: httpx2.Response, body: bytes) -> ClientError:
        status = response.status_code
        if response.is_redirect:
            message = f"{self.url()} redirects to {explanation(response.headers.get('location', '').encode())}."
        elif status == 404 and not _is_about_a_record(body):
            message = f"There is no recorder's feed at {self.url()} (404). {_WHICH_URL}"
        else:
            message = f"{self.origin} answered {status}: {explanation(body) or response.reason_phrase}"
        return ClientError(message, status)

    def value(self, response: httpx2.Response, kind: type) -> Any:
        if kind is bytes:
            return response.content
        try:
            value = jsonlib.loads_as_python(response.content)
        except ValueError:
            value = None
        if not isinstance(value, kind):
            raise self.not_a_feed()
        return value

    def records(self, value: Any, sort: str | None = None) -> list[Record]:
        try:
            return [read_record(fields) for fields in self.summaries(value, sort)]
        except NotARecord as error:
            raise self.not_a_feed() from error

    def summaries(self, value: Any, sort: str | None) -> list[dict[str, Any]]:
        """The JSON of the records in all groups of a list, oldest first or largest first."""
        found = list(unwrap(value))
        if not all(isinstance(fields, dict) and "id" in fields for fields in found):
            raise self.not_a_feed()
        found = [{name: item for name, item in fields.items() if name != "config"} for fields in found]
        return largest_first(found, sort) if sort else sorted(found, key=_start_of)

    def conversations(self, value: list[Any]) -> list[dict[str, Any]]:
        if not all(isinstance(item, dict) and {"id", "count"} <= item.keys() for item in value):
            raise self.not_a_feed()
        return value

    def not_a_feed(self) -> ClientError:
        return ClientError(f"What answers at {self.url()} is not a recorder's feed. {_WHICH_URL}")


def _is_about_a_record(body: bytes) -> bool:
    """Whether a 404 is the feed's own, for an id in the path or in a parameter."""
    error = jsonlib.loads_object(body).get("error")
    if not isinstance(error, dict) or error.get("code") != 404:
        return False
    return bool(re.search("No (record|run|media) ", explanation(body))) or error.get("param") == "against"
