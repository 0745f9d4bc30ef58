"""Parses the URLs and listen addresses of sources and outputs.

A password may contain any character, so the credentials are removed before the rest is parsed. They never appear in
`str(url)` or in an error message.
"""

import re
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from fedgame_edge.schema.enrollment import Broker
from fedgame_edge.util.errors import InputError

_SCHEME = re.compile(r"\s*[A-Za-z][A-Za-z0-9+.-]*:/*")
_END_OF_HOST = re.compile(r"[/?#]")
_HOST_AND_PORT = re.compile(r"(\[[^\]]*\]|[^:]+)(:\d+)?")


class Credentials(NamedTuple):
    username: str = ""
    password: str = ""


class Url:
    def __init__(self, text: str) -> None:
        text, self.credentials = _split_credentials(text)
        try:
            self.parts = urlsplit(text)
            self.port = self.parts.port
        except ValueError:
            raise InputError("a URL is malformed: check its host and port") from None
        self.scheme = self.parts.scheme
        self.path = unquote(self.parts.path)
        self._options = dict(parse_qsl(self.parts.query.replace("+", "%2B")))
        if self.parts.fragment or text.endswith("#"):
            raise InputError(f"{self}: write # as %23 in a URL")

    def __str__(self) -> str:
        """Return the URL without credentials and options."""
        return self.parts._replace(query="", fragment="").geturl()

    def has_option(self, name: str) -> bool:
        return name in self._options

    def pop_option(self, name: str, default: str | None = None, choices: tuple[str, ...] = ()) -> str:
        """Remove and return the query option `name`. It is required if `default` is None."""
        value = self._options.pop(name, default)
        if value is None:
            raise InputError(f"{self} needs ?{name}=…")
        if not choices or value == default:
            return value
        if value.lower() not in choices:
            raise InputError(f"{self}: the option {name} must be one of {', '.join(choices)}")
        return value.lower()

    def pop_number_option(self, name: str, low: float, high: float, default: float | None = None) -> float:
        """Like `pop_option`, for a decimal number or a hexadecimal one with the prefix `0x`."""
        text = self.pop_option(name, None if default is None else str(default))
        error = InputError(f"{self}: the option {name} must be a number from {low:g} to {high:g}")
        try:
            value = int(text, 16) if text.lower().startswith("0x") else float(text)
        except ValueError:
            raise error from None
        if not low <= value <= high:
            raise error
        return value

    def reject_unknown_options(self) -> None:
        """Raise InputError if any option has not been popped."""
        if self._options:
            raise InputError(f"{self} has no option {min(self._options)!r}")

    def get_host(self) -> str:
        if not self.parts.hostname:
            raise InputError(f"{self} needs a host")
        return self.parts.hostname

    def to_broker(self, tls: bool = False) -> Broker:
        """Return the address of a site's local broker. TLS is off by default."""
        username, password = self.credentials
        if tls or self.scheme == "mqtts":
            return Broker("mqtts", self.get_host(), self.port or 8883, username=username, password=password)
        return Broker("mqtt", self.get_host(), self.port or 1883, username=username, password=password)


def _split_credentials(text: str) -> tuple[str, Credentials]:
    """Split at the last @, unless that belongs to the path. An ambiguous URL is rejected without being quoted."""
    match = _SCHEME.match(text)
    scheme = match.group() if match else ""
    before_at, at, after_at = text.removeprefix(scheme).rpartition("@")
    if not at or scheme.lower().startswith("file:"):
        return text, Credentials()
    if not scheme.endswith("://"):
        raise InputError("a URL with credentials must start with SCHEME://")

    first_part, *later_parts = _END_OF_HOST.split(before_at)
    if later_parts and ":" not in before_at:  # no password, so the @ belongs to the path or an option
        username, _, host = first_part.rpartition("@")
        return scheme + host + text.removeprefix(scheme + first_part), Credentials(unquote(username))
    is_possible_host = "@" in first_part or _HOST_AND_PORT.fullmatch(first_part)
    if later_parts and is_possible_host:
        raise InputError(
            "a URL can be read in two ways: in its login write / as %2F, ? as %3F and # as %23, "
            "and after its host write @ as %40"
        )
    username, _, password = before_at.partition(":")
    return scheme + after_at, Credentials(unquote(username), unquote(password))


def parse_listen_address(text: str) -> tuple[str, int]:
    """Parse `[HOST:]PORT`. The default host is 127.0.0.1."""
    host, _, port = text.rpartition(":")
    if not (port.isdecimal() and 0 < int(port) < 65_536):
        raise InputError(f"{text!r} is not a port, or HOST:PORT")
    return host.strip("[]") or "127.0.0.1", int(port)
