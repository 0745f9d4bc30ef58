"""The exception types that a caller can handle. Each message is one line that names the cause."""

from fedgame_edge.util.redaction import redact_secrets


class FedgameError(Exception):
    """The base class. Secrets in URLs and invites are redacted from the message.

    `code` identifies the cause, and stays the same when the message is reworded. Each class has a default.
    """

    code = "error"

    def __init__(self, *args: object, code: str | None = None) -> None:
        super().__init__(*(redact_secrets(each) if isinstance(each, str) else each for each in args))
        self.code = code or self.code


class InputError(FedgameError, ValueError):
    """A file, reading, option or model package is invalid. Nothing was stored."""

    code = "invalid_input"


class ClosedError(InputError):
    """A method was called on a `Station` after its `close`."""

    code = "station_closed"


class MessageError(FedgameError):
    """The peer sent a malformed, forged or oversized message."""

    code = "invalid_message"


class LinkError(FedgameError):
    """The broker or the coordinator is unreachable. A retry may succeed."""

    code = "link_failed"


class RefusedError(FedgameError):
    """The coordinator received the request and rejected it."""

    code = "refused"


class TimezoneNeededError(RefusedError):
    """Neither the invite nor the station gives the site's time zone. The invite remains valid."""

    code = "timezone_needed"


class StorageError(FedgameError):
    """The state directory is full, read-only, corrupt, locked or from a newer release."""

    code = "storage_failed"
