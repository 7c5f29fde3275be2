"""Who may read the feed, and what of it. Records hold prompts, so access is refused by default."""

import base64
import hmac
import inspect
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.requests import Request

from asgi_recorder._common.addresses import is_loopback
from asgi_recorder._record.confinement import Confinement
from asgi_recorder._record.filters import BadParameter
from asgi_recorder._runtime.log import Faults, logger
from asgi_recorder._runtime.token_file import shared_token
from asgi_recorder._settings import Settings
from asgi_recorder._web.replies import Refusal

_REFUSED = (
    "This service's own rule refused access to its recorded traffic. Sign in to the service, or ask its operator. "
    "The rule is the authorize function, whose errors are in the service's log."
)
_MAX_LOGGED = 100


class Caller(NamedTuple):
    may_delete: bool
    confinement: Confinement | None = None

    @property
    def rights(self) -> dict[str, bool]:
        """For the stats and the stream. A caller who may do everything has none."""
        return ({} if self.may_delete else {"read_only": True}) | ({"confined": True} if self.confinement else {})


class Access:
    def __init__(self, settings: Settings, faults: Faults) -> None:
        self._settings = settings
        self._faults = faults
        self.generated_token = None if settings.token or settings.authorize else shared_token()
        self._logged: set[str] = set()

    async def check(self, request: Request) -> Caller:
        if has_token(request, self._settings.read_token):
            return Caller(may_delete=False)
        if self._settings.authorize:
            try:
                verdict = self._settings.authorize(request)
                if isinstance(verdict := await verdict if inspect.isawaitable(verdict) else verdict, Mapping):
                    return Caller(may_delete=False, confinement=Confinement.of(verdict))
                if verdict:
                    return Caller(may_delete=True)
            except BadParameter as error:
                self._log_once(str(error))
            except Exception as error:
                self._faults.log("authorize raised, and the caller was refused", error)
            raise Refusal(403, _REFUSED)
        if has_token(request, self._settings.token or self.generated_token):
            return Caller(may_delete=True)
        if self._settings.allow_local and _is_direct_and_local(request):
            return Caller(may_delete=True)
        where = (
            "It is in $XDG_STATE_HOME/asgi-recorder/token (by default ~/.local/state/asgi-recorder/token) "
            "on the service's host."
            if self.generated_token
            else "It is the service's token setting, or its ASGI_RECORDER_TOKEN."
        )
        # Not Basic: a browser would then keep the password, and send it for any page that asks.
        challenge = {"www-authenticate": 'Bearer realm="asgi-recorder"'}
        raise Refusal(401, f"Send the recorder's token as 'Authorization: Bearer TOKEN'. {where}", headers=challenge)

    def _log_once(self, problem: str) -> None:
        if problem not in self._logged and len(self._logged) < _MAX_LOGGED:
            self._logged.add(problem)
            message = "asgi-recorder: authorize returned filters that cannot be used, and the caller was refused: %s."
            logger.error(message, problem)


def has_token(request: Request, token: str | None) -> bool:
    scheme, _, value = request.headers.get("authorization", "").strip().partition(" ")
    given = value.strip().encode("latin-1")
    if scheme.lower() == "basic":
        try:
            given = base64.b64decode(given).partition(b":")[2]
        except ValueError:
            return False
    elif scheme.lower() != "bearer":
        return False
    return token is not None and hmac.compare_digest(given, token.encode())


def _is_direct_and_local(request: Request) -> bool:
    """The peer rules out strangers, the headers a proxy, `Host` DNS rebinding, and `Origin` other sites' pages."""
    peer = (request.scope.get("client") or ("",))[0]
    is_test_client = peer == "testclient"
    if not (is_test_client or is_loopback(peer)):
        return False
    if any(name in ("forwarded", "x-real-ip", "via") or name.startswith("x-forwarded-") for name in request.headers):
        return False
    host = request.headers.get("host", "").lower()
    try:
        name = urlsplit(f"//{host}").hostname or ""
        origins = [urlsplit(origin.lower()).netloc for origin in request.headers.getlist("origin")]
    except ValueError:
        return False
    is_local_name = name.endswith(".localhost") or (is_test_client and name == "testserver")
    return "@" not in host and (is_local_name or is_loopback(name)) and all(origin == host for origin in origins)
