"""The stations that are admitted to rounds, with an index of the waiting, absent and active ones of each cohort.

The core queries the index several times a second, so it is updated incrementally and no query scans the fleet.
"""

import bisect
import random
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from fedgame_coordinator.schema import RoundState
from fedgame_edge.schema.messages import Offer
from fedgame_edge.schema.training import PACKAGE_FORMATS
from fedgame_edge.timeseries.load_series import DAY_S

ACTIVE_WINDOW_S = 2 * DAY_S
MAX_ABSENT_PARTICIPANTS = 512  # in one round
BURST_WINDOW_S = 60


@dataclass(frozen=True)
class Admission:
    """A roster entry as the rounds need it: the station's message key, and its assigned package."""

    name: str
    station_id: str  # empty while its invite is unused
    key: bytes = field(repr=False)
    offer: Offer
    since_s: float
    group: str = ""


def explain_unsupported_release(release: str, formats: list[int]) -> str | None:
    """Return why a station that reads the package formats `formats` is refused, or None if it is supported."""
    if PACKAGE_FORMATS[-1] in formats:
        return None
    return f"release {release!r:.40} cannot read model packages of format {PACKAGE_FORMATS[-1]}: upgrade the station"


class IndexEntry(NamedTuple):
    package: bytes
    seen_s: float
    has_head: bool
    waiting_since_s: float | None


class ParticipantSample(NamedTuple):
    names: list[str]  # sorted, so that the order of arrival does not matter
    absent_weight: float  # the number of stations that each sampled absent station represents


class CohortIndex:
    """The stations of one cohort, in sorted lists."""

    def __init__(self) -> None:
        self._upload_times_s: list[float] = []
        self._admission_times_s: list[float] = []  # of the stations that have not uploaded yet
        self._absent: list[str] = []
        self._waiting: list[tuple[float, str]] = []  # (waiting_since_s, name)

    def add_station(self, name: str, entry: IndexEntry) -> None:
        bisect.insort(self._upload_times_s if entry.has_head else self._admission_times_s, entry.seen_s)
        if entry.waiting_since_s is not None:
            bisect.insort(self._waiting, (entry.waiting_since_s, name))
        elif entry.has_head:
            bisect.insort(self._absent, name)

    def remove_station(self, name: str, entry: IndexEntry) -> None:
        times_s = self._upload_times_s if entry.has_head else self._admission_times_s
        del times_s[bisect.bisect_left(times_s, entry.seen_s)]
        if entry.waiting_since_s is not None:
            del self._waiting[bisect.bisect_left(self._waiting, (entry.waiting_since_s, name))]
        elif entry.has_head:
            del self._absent[bisect.bisect_left(self._absent, name)]

    def count_waiting_stations(self) -> int:
        return len(self._waiting)

    def is_due(self, quorum: float, deadline_s: float, now_s: float) -> bool:
        """Return whether the round has reached `quorum` or `deadline_s`.

        In a large cohort, uploads of the last BURST_WINDOW_S count towards the quorum even if answered, so the end of a
        burst does not wait. In a small cohort they do not, which keeps the stations' quick rounds synchronized.
        """
        if not self._waiting:
            return False
        uploads_s, active_since_s = self._upload_times_s, now_s - ACTIVE_WINDOW_S
        active_count = _count_times_after(uploads_s, active_since_s) + _count_times_after(
            self._admission_times_s, active_since_s
        )
        ready_count = len(self._waiting)
        if active_count > MAX_ABSENT_PARTICIPANTS:
            recent_count = _count_times_after(uploads_s, now_s - BURST_WINDOW_S) - _count_times_after(uploads_s, now_s)
            ready_count = max(ready_count, recent_count)
        first_s, last_s = self._waiting[0][0], self._waiting[-1][0]
        longest_wait_s = max(now_s - first_s, last_s - now_s)  # the clock may have been set back
        return ready_count >= quorum * active_count or longest_wait_s >= deadline_s

    def sample_participants(self, seed: int) -> ParticipantSample:
        """Return all waiting stations and a sample of the absent ones, weighted to represent them all."""
        absent = random.Random(seed).sample(self._absent, min(MAX_ABSENT_PARTICIPANTS, len(self._absent)))
        waiting = [name for _, name in self._waiting]
        return ParticipantSample(sorted(waiting + absent), max(1, len(self._absent) / MAX_ABSENT_PARTICIPANTS))


class ParticipantIndex:
    def __init__(self) -> None:
        self.cohorts: dict[bytes, CohortIndex] = defaultdict(CohortIndex)  # by package id
        self._entries: dict[str, IndexEntry] = {}

    def update_station(self, admission: Admission, state: RoundState | None) -> None:
        """Index a station. Until its first upload it belongs to the cohort of its assigned package."""
        if state is None or state.head is None:
            entry = IndexEntry(admission.offer.package, admission.since_s, False, None)
        else:
            entry = IndexEntry(state.package, state.last_upload_s, True, state.waiting_since_s)
        self.remove_station(admission.name)
        self._entries[admission.name] = entry
        self.cohorts[entry.package].add_station(admission.name, entry)

    def remove_station(self, name: str) -> None:
        entry = self._entries.pop(name, None)
        if entry:
            self.cohorts[entry.package].remove_station(name, entry)


def _count_times_after(times_s: list[float], threshold_s: float) -> int:
    return len(times_s) - bisect.bisect_right(times_s, threshold_s)
