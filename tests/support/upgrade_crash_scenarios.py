"""Crash scenarios for the first start of this release on the state of release 0.1.0.

1. After any crash, the station has the same load, forecast, settings and round count.
2. A rollback is possible: the old database is intact, either in place or as the rollback copy.
3. The database needs no repair, and the next start succeeds.
"""

import functools
from dataclasses import replace
from unittest import mock

from fedgame_edge import Station
from fedgame_edge.service.maintenance import DailyMaintenance
from fedgame_edge.service.repair import repair_database
from fedgame_edge.storage import state_directory
from fedgame_edge.storage.migrations.station_database import SCHEMA
from fedgame_edge.util import atomic_files, sqlite
from tests.support.crash_injection import CrashScenario
from tests.support.releases import dump_database, list_changes_since_format_1, unpack_format_1

STATIONS = {"noisy": "meters, sessions and noise", "custom": "its operator's own model"}


def start_station(path):
    """Perform all writes that precede the first round: migration, repair, pruning and the snapshot."""
    with Station(path) as station, atomic_files.lock_directory(path):
        DailyMaintenance(station._state).run_if_due()


def find_violation(old_rows, expected, path, _):
    if old_rows not in (
        dump_database(each) for each in path.glob("station.db*") if each.suffix in (".db", ".format-1")
    ):
        return "the earlier release's database is lost"
    with Station(path) as station:
        if repair_database(station._state):
            return "the database needed a repair"
    start_station(path)
    changed = list_changes_since_format_1(path, expected)
    return changed and f"these values differ: {', '.join(changed)}"


def create_scenarios(work_directory):
    expected = unpack_format_1(work_directory / "format 1")
    for name, description in STATIONS.items():
        directory = work_directory / "format 1" / name
        contents = {path.name: path.read_bytes() for path in directory.iterdir()}
        old_rows = dump_database(directory / "station.db")
        yield CrashScenario(
            f"a station with {description}",
            contents,
            start_station,
            functools.partial(find_violation, old_rows, expected[name]),
        )


def _commit_migration_early():
    def migrate_and_commit(connection):
        SCHEMA.migrations[0](connection)
        connection.execute("COMMIT")

    return mock.patch.object(
        state_directory, "SCHEMA", replace(SCHEMA, migrations=(migrate_and_commit, *SCHEMA.migrations[1:]))
    )


def _disable_copy_sync():
    return mock.patch.object(sqlite, "copy_database", lambda connection, path: path.write_bytes(connection.serialize()))


LARGEST_SCENARIO = f"a station with {STATIONS['noisy']}"
CONTROLS = {
    "the migration commits before it records the new format": (LARGEST_SCENARIO, _commit_migration_early),
    "the copy of the old database is not synced": (LARGEST_SCENARIO, _disable_copy_sync),
}
