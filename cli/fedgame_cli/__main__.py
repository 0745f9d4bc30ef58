"""The entry point of `fedgame-edge` and `python -m fedgame_cli`."""

import atexit
import gc
import signal
import sys

# They spend most of their time on imports, or on a report, and create little cyclic garbage.
_SHORT_COMMANDS = (["forecast"], ["status"], ["coordinator", "status"])


def main() -> None:
    """Block SIGTERM during the imports. `run_command` unblocks it after installing a handler."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    if any(sys.argv[1 : 1 + len(words)] == words for words in _SHORT_COMMANDS):
        gc.disable()
        atexit.register(gc.freeze)  # the interpreter collects at exit, even if collection is disabled
    from fedgame_cli import main as commands

    commands.main()


if __name__ == "__main__":
    main()
