"""A vendor's program for the chaos test: it records readings, runs rounds, and prints what was acknowledged.

Usage: `python -m tests.support.gateway STATE_DIRECTORY FIRST_INDEX EPOCH_S [unsynced]`. A day lasts two seconds.
"""

import itertools
import logging
import os
import signal
import sys
import time
from datetime import UTC, datetime

FIRST_READING_S = 1_700_000_100
CLOCK_SPEEDUP = 43_200


def get_reading_kw(index):
    return 1.0 + index * 7 % 50


def print_event(*words):
    os.write(1, (" ".join(map(str, words)) + "\n").encode())


def main(state_directory, first_index, epoch_s, unsynced=False):
    real_time = time.time
    time.time = lambda: epoch_s + (real_time() - epoch_s) * CLOCK_SPEEDUP
    logging.basicConfig(level=logging.WARNING)

    from fedgame_edge import Station
    from fedgame_edge.federation import core
    from fedgame_edge.federation.round_session import RoundSession
    from fedgame_edge.service import scheduler

    scheduler.POLL_INTERVAL_S = 0.2
    save, handle_update, unsaved = RoundSession._save_state, core.StationCore.handle_update, []

    def track_update(self, update, history):
        if applied := handle_update(self, update, history):
            unsaved[:] = [(self.progress, update.seq)]
        return applied

    def track_save(self):
        save(self)
        progress = self.core.progress
        if unsaved and unsaved[0][0] is progress:
            print_event("applied", unsaved.pop()[1], progress.rounds)

    core.StationCore.handle_update, RoundSession._save_state = track_update, track_save
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with Station(state_directory) as station:
        if unsynced:  # the control: without fsync, a power loss must lose readings
            station._state.database.query("PRAGMA synchronous = OFF")
            os.fsync = os.fdatasync = lambda _: None
        else:
            station.start()
        for index in itertools.count(first_index):
            station.record(get_reading_kw(index), datetime.fromtimestamp(FIRST_READING_S + 300 * index, UTC))
            if index % 5 == 4:
                station.flush()
                print_event("acknowledged", index)
                time.sleep(0.15)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), len(sys.argv) > 4)
