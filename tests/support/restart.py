"""Restarts a station in place, for tests that keep references to the object."""


def restart_station(station):
    """Close `station`, which commits its readings to the database, and reopen its state directory."""
    station.close()
    station.__init__(station._state.path)
