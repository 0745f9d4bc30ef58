"""Cancellation of a DNS lookup, TCP connect or TLS handshake, each of which can block for minutes."""

import threading
from collections.abc import Callable
from concurrent import futures

from fedgame_edge.util.errors import LinkError

POLL_INTERVAL_S = 0.2


def run_cancellable[Result](is_cancelled: Callable[[], bool], call: Callable[[], Result]) -> Result:
    """Run `call` in a daemon thread, which unlike an executor's can be abandoned when `is_cancelled` returns true."""
    future = futures.Future[Result]()

    def run_call() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_call, daemon=True).start()
    while not futures.wait([future], POLL_INTERVAL_S).done:
        if is_cancelled():
            raise LinkError("the connection attempt was cancelled")
    return future.result()
