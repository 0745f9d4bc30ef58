"""Records the rotations of the keys in `broker/`, which `coordinator retire-keys` starts.

1. Stations reject server keys issued before the last rotation: see `fedgame_edge.protocol.key_retirement`.
2. The coordinator's client certificate is in the same directory, so it is revoked too. Each rotation starts a new
   series of its serial numbers, and the revocation list dates the old series with the rotation time.
3. A restored fleet can therefore recover missed rotations from a newer list. Otherwise it would use a series that its
   broker rejects.
"""

import time
from collections.abc import Iterable
from itertools import pairwise

from fedgame_coordinator.pki.authority import COORDINATOR, RevokedSerials, compute_serial, list_valid_serials
from fedgame_coordinator.schema import KeyRotations
from fedgame_edge.util.sqlite import Database

_RECORD = "retirements"


def load_rotation_times_s(database: Database) -> list[int]:
    return (database.get_record(_RECORD, KeyRotations) or KeyRotations()).times_s


def get_last_rotation_s(database: Database) -> int:
    """Return 0 if the keys were never rotated."""
    return max(load_rotation_times_s(database), default=0)


def rotate_keys(database: Database) -> int:
    """Record a rotation and return its time: the next whole second, which is the resolution of certificates."""
    with database.transaction():
        rotation_s = max(int(time.time()), get_last_rotation_s(database)) + 1
        add_rotation_times(database, [rotation_s])
    return rotation_s


def add_rotation_times(database: Database, times_s: Iterable[int]) -> None:
    if merged_s := sorted({*load_rotation_times_s(database), *times_s}):
        database.put_record(_RECORD, KeyRotations(merged_s))


def get_coordinator_series(since_s: int) -> str:
    return f"{COORDINATOR} {since_s}" if since_s else COORDINATOR


def list_retired_serials(database: Database) -> RevokedSerials:
    return {
        serial: until_s
        for since_s, until_s in pairwise([0, *load_rotation_times_s(database)])
        for serial in list_valid_serials(get_coordinator_series(since_s), until_s)
    }


def import_rotations(database: Database, serials: RevokedSerials) -> None:
    for revoked_s in sorted(set(serials.values())):
        if serials.get(compute_serial(get_coordinator_series(get_last_rotation_s(database)), revoked_s)) == revoked_s:
            add_rotation_times(database, [int(revoked_s)])
