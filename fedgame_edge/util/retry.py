"""Retry loop with exponential backoff for long-running jobs, and one-line descriptions of their errors."""

import logging
import random
import ssl
import threading
import time
from collections.abc import Callable

from fedgame_edge.util.errors import FedgameError, RefusedError

log = logging.getLogger(__name__)


class Backoff:
    """Exponential backoff with jitter, so that a fleet's stations do not reconnect simultaneously."""

    def __init__(self, max_delay_s: float, initial_delay_s: float = 1) -> None:
        self.max_delay_s = max_delay_s
        self._initial_delay_s = initial_delay_s
        self._ceiling_s = initial_delay_s

    def draw_delay_s(self) -> float:
        ceiling_s = min(self._ceiling_s, self.max_delay_s)
        self._ceiling_s = 2 * ceiling_s
        return random.uniform(ceiling_s / 2, ceiling_s)

    def reset_delay(self) -> None:
        self._ceiling_s = self._initial_delay_s


def describe_error(error: Exception) -> str:
    """Return the cause of an I/O or TLS error, without error numbers or OpenSSL source locations."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message})"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({(error.reason or str(error)).replace('_', ' ').lower()})"
    return str(getattr(error, "strerror", None) or error)


def run_with_retry(
    name: str,
    step: Callable[[], float | None],
    stop: threading.Event,
    backoff: Backoff,
    on_failure: Callable[[Exception], None] = lambda error: None,
) -> None:
    """Call `step` repeatedly until `stop` is set.

    `step` returns the delay in seconds before the next call, or None to finish. If it raises, `on_failure` may clean
    up, or raise to end the loop. The delay then comes from `backoff`, and is its maximum after a RefusedError, which a
    faster retry would not resolve. Consecutive identical errors are logged once.
    """
    last_cause = ""
    while not stop.is_set():
        start_s = time.monotonic()
        try:
            delay_s = step()
            backoff.reset_delay()
            last_cause = ""
        except Exception as error:
            on_failure(error)
            if time.monotonic() - start_s > backoff.max_delay_s:  # it ran successfully for a long time first
                backoff.reset_delay()
            delay_s = backoff.max_delay_s if isinstance(error, RefusedError) else backoff.draw_delay_s()
            cause = describe_error(error)
            if cause != last_cause and not stop.is_set():
                is_unexpected = not isinstance(error, FedgameError | OSError)
                log.warning("%s: %s; trying again in %.0f s", name, cause, delay_s, exc_info=is_unexpected)
            last_cause = cause
        if delay_s is None:
            return
        stop.wait(delay_s)
