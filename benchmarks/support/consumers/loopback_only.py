"""Importing this module restricts a process to loopback. By default, both consumers would call external services."""

import sys

LOOPBACK = ("127.0.0.1", "localhost", "::1")


def _reject_non_loopback(event, arguments):
    if event == "socket.bind" and arguments[1] == ("", 0):
        return  # paho binds like this before it connects, and the connect call is checked
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in LOOPBACK:
        raise PermissionError(f"{event} for {host!r}: this check stays on loopback")


sys.addaudithook(_reject_non_loopback)
