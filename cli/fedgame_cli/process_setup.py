"""Sets up a command's process: logging, signal handling, and one-line error messages."""

import io
import logging
import os
import signal
import sys
from collections.abc import Callable

from fedgame_cli.output import adapt_message
from fedgame_edge.util.errors import FedgameError
from fedgame_edge.util.redaction import redact_secrets

_COORDINATOR_DEPENDENCIES = (
    "amqtt",
    "jinja2",
    "msgspec",
    "onnx",
    "onnxscript",
    "rich",
    "starlette",
    "torch",
    "uvicorn",
)
EXTRA_BY_MODULE = {"websockets": "ocpp", **dict.fromkeys(_COORDINATOR_DEPENDENCIES, "coordinator")}


class _RedactingStream(io.TextIOWrapper):
    """Redacts secrets from standard error: log lines, warnings, tracebacks and error messages."""

    def write(self, text: str) -> int:
        super().write(redact_secrets(text))
        return len(text)


class _FlagFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return adapt_message(super().format(record))


class _JournalFormatter(_FlagFormatter):
    def format(self, record: logging.LogRecord) -> str:
        priority = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4}.get(record.levelno, 3)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).splitlines())


def _create_log_handler() -> logging.Handler:
    """Under systemd, prefix each line with its priority and omit the time, which the journal adds."""
    handler = logging.StreamHandler()
    terminal_formatter = _FlagFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_JournalFormatter() if "JOURNAL_STREAM" in os.environ else terminal_formatter)
    return handler


def run_command(command: Callable[[], object], is_service: bool = False) -> None:
    """Call `command`. SIGTERM raises SystemExit so that it cleans up, with status 0 if `is_service`, else 143."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if isinstance(stream := sys.stderr, io.TextIOWrapper):
        sys.stderr = _RedactingStream(stream.buffer, stream.encoding, stream.errors, line_buffering=True)
    logging.basicConfig(handlers=[_create_log_handler()])
    for package in ("fedgame_edge", "fedgame_coordinator"):
        logging.getLogger(package).setLevel(logging.INFO)
    # The station's matrices are small, and numpy's idle BLAS threads would cost memory and start-up time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning idle torch threads slow down a loaded machine
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0 if is_service else 143))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    try:
        command()
    except FedgameError as error:
        sys.exit(f"error: {adapt_message(str(error), error.code)}")
    except BrokenPipeError:  # the reader has exited, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes the stream again at exit
        sys.exit(1)
    except OSError as error:
        sys.exit(f"error: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}")
    except ModuleNotFoundError as error:
        if (name := (error.name or "").partition(".")[0]) not in EXTRA_BY_MODULE:
            raise
        sys.exit(f"error: this command needs {name}: install fedgame-edge with its [{EXTRA_BY_MODULE[name]}] extra")
