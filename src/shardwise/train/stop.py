"""Turn SIGTERM and Ctrl-C into a request to stop, so that the run saves first."""

import os
import signal
import time
from types import FrameType
from typing import Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_ECHO_SECONDS = 1.0  # A signal to a whole process group arrives twice: directly, and passed on by the launcher.


class StopRequest:
    """While it is entered, a signal is only noted. A second Ctrl-C ends the process at once."""

    def __init__(self) -> None:
        self._signal = 0
        self._noted_at = 0.0
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    def __enter__(self) -> Self:
        # `nohup` asks for SIGHUP to be ignored.
        wanted = [n for n in _SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
        self._previous = {number: signal.signal(number, self._note) for number in wanted}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def pending(self) -> int:
        """The signal that asked for a stop, or 0. A launcher that was killed asks for one too."""
        orphaned = self._launcher not in (None, os.getppid())
        return self._signal or (int(signal.SIGHUP) if orphaned else 0)

    def _note(self, number: int, _: FrameType | None) -> None:
        if not self._signal:
            self._signal, self._noted_at = number, time.monotonic()
        elif self._signal == signal.SIGINT and time.monotonic() - self._noted_at > _ECHO_SECONDS:
            os._exit(128 + signal.SIGINT)
