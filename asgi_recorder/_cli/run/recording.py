"""The file of `run --playback`, from before the program starts until it is written."""

import shlex
from typing import NamedTuple

from asgi_recorder._build.credentials import find
from asgi_recorder._build.credentials.scrub import Scrubber
from asgi_recorder._capture.capture import Capture
from asgi_recorder._capture.in_flight import InFlight
from asgi_recorder._cli.serving import checking_settings
from asgi_recorder._cli.socket_player import SocketPlayer
from asgi_recorder._exports.figures import counted
from asgi_recorder._playback.session import Session

_MAX_MISSES = 5
"""The later ones mostly follow from the first."""
_IN_A_MISS = "To send this call and keep its reply, add --mode update."


class Playback(NamedTuple):
    file: str
    mode: str
    ignore: tuple[str, ...]


class Recording:
    def __init__(
        self, options: Playback, capture: Capture[InFlight], intercept: tuple[str, ...], command: tuple[str, ...]
    ) -> None:
        with checking_settings(ignore="--ignore"):
            self._session = Session(options.file, options.mode, options.ignore, capture, _IN_A_MISS)
        self._options, self._intercept, self._command = options, intercept, command
        self.mode, self.is_playing = options.mode, options.mode != "record"
        self.player = SocketPlayer(self._session, self._note_miss)
        self.sink, self.hosts, self.keys = self._session.sink, self._session.hosts(), self._session.missing_keys()
        self.problems: list[str] = []
        """With any, `run` fails."""
        self._missed = 0

    def note_unplayed(self, host: str) -> None:
        problem = f"a call to {host} was stopped: it was made past the proxy, with a WebSocket or with Node's undici"
        if problem not in self.problems:
            self.problems.append(problem)

    def finish(self, has_succeeded: bool) -> list[str]:
        """Writes the file, if the mode and the program's end allow that. Returns what to say."""
        file, played = self._options.file, counted(self.player.played, "call")
        lines = [f"played {played} from {file}, which cost nothing this time"] if self.is_playing else []
        if self._missed:
            self.problems.append(f"{file} lacks {counted(self._missed, 'call')}. To update it:\n{self._to_update()}")
        if self.mode == "play":
            return lines
        if not has_succeeded:
            return [*lines, f"{file} was not written, since the command did not end by itself with 0"]
        try:
            self._session.save()
        except ValueError as error:
            self.problems.append(str(error))
        except OSError as error:
            self.problems.append(f"{file} cannot be written: {error.strerror}")
        return lines if self.problems else [*lines, f"{file} now has the calls of this run"]

    def _note_miss(self, message: str) -> None:
        self._missed += 1
        message = message.removesuffix(f"\n{_IN_A_MISS}")
        if len(self.problems) < _MAX_MISSES and message not in self.problems:
            self.problems.append(message)

    def _to_update(self) -> str:
        """It goes into a log, and the shell may have put a key in the command."""
        words = ["asgi-recorder", "run", "--playback", self._options.file, "--mode", "update"]
        for flag, values in (("--ignore", self._options.ignore), ("--intercept", self._intercept)):
            words += [word for value in values for word in (flag, value)]
        command = shlex.join([*words, "--", *self._command])
        return Scrubber(find.in_text(command)).text(command)
