"""Derives the status of the fleet and of each station from the roster and the round states."""

import functools
import math
import time
from collections import Counter
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple

from fedgame_coordinator.monitoring.problems import PROBLEMS
from fedgame_coordinator.pki import key_rotation
from fedgame_coordinator.rounds.participants import explain_unsupported_release
from fedgame_coordinator.schema import CohortStatus, FleetStatus, RosterEntry, RoundState, StationStatus
from fedgame_coordinator.storage.fleet_store import FleetStore, TableCache
from fedgame_coordinator.storage.record_views import create_view_decoder
from fedgame_edge.model.package import Package, is_released
from fedgame_edge.schema.messages import RELEASE
from fedgame_edge.schema.reports import INFORMATIONAL_CODES, WARNING_DEPENDS_ON_VALUES
from fedgame_edge.schema.signals import SignalUsage
from fedgame_edge.timeseries.load_series import DAY_S

LATE_AFTER_S = 1.5 * DAY_S
SILENT_AFTER_S = 7 * DAY_S
BUDGET_WARNING_PERCENT = 80
EXPIRY_WARNING_S = 45 * DAY_S
HALF_DAY_S = DAY_S / 2  # the thresholds above, and the rounding points of day counts, are multiples of it
STATES = ("rejected", "silent", "late", "warning", "expired", "invited", "joined", "healthy")  # most severe first
_PROBLEM_RANKS = {key: rank for rank, key in enumerate(PROBLEMS)}


class _KeyRotation(NamedTuple):
    """The last rotation of the fleet's server keys."""

    before_s: int = 0
    is_announced_by_broker: bool = False  # if false, only the enrollment listener announces it


class StatusReader:
    """Reads a fleet's status repeatedly, and recomputes only the stations whose status may have changed."""

    def __init__(self, store: FleetStore) -> None:
        database = store.database
        self._store = store
        self._entries = TableCache(database, "roster", create_view_decoder(database, RosterEntry))
        self._round_states = TableCache(database, "round_summaries", create_view_decoder(database, RoundState))
        self._stations: dict[str, StationStatus] = {}
        self._expiry_times_s: dict[str, float] = {}  # 0 after a station's rows change
        self._peer_names: set[str] = set()
        self._read_s = 0.0
        self._key_rotation = _KeyRotation()

    def read_status(self) -> FleetStatus:
        store = self._store
        settings = store.get_settings()
        now_s = time.time()
        rotation = _KeyRotation(key_rotation.get_last_rotation_s(store.database), settings.runs_broker)
        if rotation != self._key_rotation or now_s < self._read_s:  # the keys were rotated, or the clock went back
            self._expiry_times_s = dict.fromkeys(self._expiry_times_s, 0)
        self._key_rotation = rotation
        self._read_s = now_s
        self._invalidate_changed_stations()
        self._refresh_expired_stations(now_s)
        round_states = self._round_states.by_name
        stations = sorted(self._stations.values(), key=lambda station: station.name)
        releases = Counter(station.release for station in stations if station.release)
        pending = Counter(change for station in stations for change in station.pending)
        return FleetStatus(
            fleet=store.fleet_id,
            as_of=datetime.fromtimestamp(int(now_s), UTC),
            broker=str(settings.broker),
            cohorts=_build_cohort_statuses(store, round_states),
            stations=stations,
            release=RELEASE,
            releases=dict(sorted(releases.items())),
            pending=dict(pending.most_common()),
        )

    def _invalidate_changed_stations(self) -> None:
        self._expiry_times_s |= dict.fromkeys(self._entries.refresh_rows(), 0)
        round_states = self._round_states.refresh_rows()
        self._expiry_times_s |= dict.fromkeys(round_states, 0)
        # Only a station with a round state is shown as a peer.
        added_or_removed = {name for name, each in round_states.items() if (each is None) == (name in self._peer_names)}
        if added_or_removed:
            self._peer_names ^= added_or_removed
            for name, round_state in self._round_states.by_name.items():
                if name not in round_states and not added_or_removed.isdisjoint(round_state.peers):
                    self._expiry_times_s[name] = 0

    def _refresh_expired_stations(self, now_s: float) -> None:
        round_states = self._round_states.by_name
        for name in [name for name, until_s in self._expiry_times_s.items() if until_s <= now_s]:
            if entry := self._entries.by_name.get(name):
                self._stations[name] = _build_station_status(
                    self._store, entry, round_states, self._key_rotation, now_s
                )
                self._expiry_times_s[name] = _compute_status_expiry_s(entry, round_states.get(name), now_s)
            else:
                del self._expiry_times_s[name]
                self._stations.pop(name, None)


def read_status(store: FleetStore) -> FleetStatus:
    return StatusReader(store).read_status()


def get_problem_key(code: str) -> str:
    """Return the key in PROBLEMS for a warning code. A later release may send an unknown code."""
    return code if code in WARNING_DEPENDS_ON_VALUES and code in PROBLEMS else "other"


def is_same_month(first_s: float, second_s: float) -> bool:
    """Compare calendar months in UTC, which is the period of a station's byte budget."""
    return _get_month(first_s // DAY_S) == _get_month(second_s // DAY_S)


@functools.lru_cache
def _get_month(epoch_day: float) -> tuple[int, ...]:
    return time.gmtime(epoch_day * DAY_S)[:2]


def _build_cohort_statuses(store: FleetStore, round_states: dict[str, RoundState]) -> list[CohortStatus]:
    sizes = Counter(state.package for state in round_states.values())
    cohorts = []
    for package_id, cohort in store.load_cohorts().items():
        package = store.require_package(package_id)
        cohorts.append(
            CohortStatus(
                model=_format_model_id(package_id),
                recipe=package.manifest.recipe,
                interval_min=package.manifest.interval_s / 60,
                round=cohort.round,
                last_round=_to_datetime(cohort.recent[-1].closed_s),
                recent_rounds=cohort.recent,
                stations=sizes[package_id],
            )
        )
    return cohorts


def _build_station_status(
    store: FleetStore, entry: RosterEntry, round_states: dict[str, RoundState], rotation: _KeyRotation, now_s: float
) -> StationStatus:
    round_state = round_states.get(entry.name) or RoundState("")
    budget_percent = round_state.budget_used if is_same_month(round_state.last_upload_s, now_s) else 0
    state, reason = _classify_station(entry, round_state, budget_percent, now_s)
    is_at_privacy_limit = _is_at_privacy_limit(round_state)
    codes = [] if is_at_privacy_limit else round_state.warnings or []  # stored warnings may be years old
    notices = _get_notices(entry, budget_percent, now_s)
    problems = {state, *map(get_problem_key, codes), *notices}
    # A station reports its release in each upload and each renewal. The later report applies.
    latest_report = round_state if round_state.last_upload_s > entry.renewed_s else entry
    unsupported_reason = (
        explain_unsupported_release(latest_report.release, latest_report.formats) if entry.station_id else None
    )
    is_declined = _is_declined(round_state, store.require_package(entry.package))
    pending = {"upgrade_required": unsupported_reason} if unsupported_reason else {}
    pending |= _get_pending_changes(entry, round_state, is_declined, rotation, now_s)
    if is_declined:
        problems.add("declined")
    if is_at_privacy_limit:
        problems.add("privacy_limit")
    usage, peers = round_state.signal_usage, round_state.peers
    if not peers.keys() <= round_states.keys():  # a peer was revoked while `serve` was stopped
        peers = {peer: share for peer, share in peers.items() if peer in round_states}
    assigned_model = _format_model_id(entry.package)
    return StationStatus(
        name=entry.name,
        station_id=entry.station_id,
        group=entry.group or None,
        state=state,
        reason=reason,
        model=_format_model_id(round_state.package or entry.package),
        last_contact=_to_datetime(_get_last_contact_s(round_state)),
        rounds=round_state.rounds,
        evidence_days=round_state.evidence_days,
        trust=round_state.trust,
        gain=round_state.gain,
        peers=peers,
        experts=round_state.experts,
        budget_used_percent=budget_percent,
        certificate_expires=_to_datetime(entry.certificate_expires_s),
        rejections=round_state.rejections,
        last_rejection=round_state.last_rejection or None,
        warnings=codes,
        sends_warnings=round_state.warnings is not None,
        notices=list(notices.values()),
        problems=sorted(PROBLEMS.keys() & problems, key=_PROBLEM_RANKS.__getitem__),
        invite_expires=_to_datetime(entry.invite_expires_s),
        release=latest_report.release if entry.station_id else None,
        package_formats=latest_report.formats if entry.station_id else [],
        assigned_model=assigned_model,
        declined_model=assigned_model if is_declined else None,
        pending=list(pending.values()),
        pending_codes=list(pending),
        signals=None if usage is None else {name: _get_usage_names(flags) for name, flags in usage.items()},
    )


@cache
def _format_model_id(package_id: bytes) -> str:
    return package_id.hex()[:12]


@cache
def _get_usage_names(flags: int) -> tuple[str, ...]:
    return tuple(name.lower() for name, flag in SignalUsage.__members__.items() if flags & flag)


def _compute_status_expiry_s(entry: RosterEntry, round_state: RoundState | None, now_s: float) -> float:
    """Time changes a status only at multiples of HALF_DAY_S from a reference time. Time 0 covers month starts."""
    last_activity_s = max(_get_last_contact_s(round_state) if round_state else 0, entry.since_s)
    reference_times_s = (0, last_activity_s, entry.certificate_expires_s or 0, entry.invite_expires_s or 0)
    return now_s + min([(time_s - now_s) % HALF_DAY_S for time_s in reference_times_s])


def _get_last_contact_s(round_state: RoundState) -> float:
    return max(round_state.last_upload_s, round_state.at_privacy_limit_s)


def _is_at_privacy_limit(round_state: RoundState) -> bool:
    return round_state.at_privacy_limit_s > round_state.last_upload_s


def _classify_station(entry: RosterEntry, round_state: RoundState, budget_used: int, now_s: float) -> tuple[str, str]:
    """Return one of STATES and the reason. The reason is empty if the warnings already state it."""
    if not entry.station_id:
        if entry.has_open_invite(now_s):
            return "invited", "its invite is unused"
        return "expired", "its invite expired unused"
    if round_state.rejected_s > _get_last_contact_s(round_state):
        return "rejected", round_state.last_rejection
    inactive_s = now_s - max(_get_last_contact_s(round_state), entry.since_s)
    if inactive_s > LATE_AFTER_S:
        state = "silent" if inactive_s > SILENT_AFTER_S else "late"
        reason = f"no {'contact' if _is_at_privacy_limit(round_state) else 'upload'} for {inactive_s / DAY_S:.0f} days"
        if budget_used == 100:
            reason += ", perhaps because its byte budget is spent"
        return state, reason
    if _is_at_privacy_limit(round_state):
        return "healthy", "it has reached its privacy limit, and uploads nothing"
    if not round_state.last_upload_s:
        return "joined", "it has not uploaded yet"
    if not INFORMATIONAL_CODES.issuperset(round_state.warnings or ()):
        return "warning", ""
    return "healthy", ""


def _is_declined(round_state: RoundState, package: Package) -> bool:
    """Return whether the station's last upload shows that it supports `package`, but does not allow it."""
    is_allowed = round_state.allows_operator_model or round_state.package == package.id or is_released(package.sha256)
    return not is_allowed and package.manifest.format in round_state.formats


def _get_pending_changes(
    entry: RosterEntry, round_state: RoundState, is_declined: bool, rotation: _KeyRotation, now_s: float
) -> dict[str, str]:
    """Return the description of each change that has not reached the station, by its code."""
    changes = {}
    model = _format_model_id(entry.package)
    runs_other_model = round_state.package not in (b"", entry.package)
    if runs_other_model and is_declined:
        changes["model_declined"] = f"model {model} is declined until the site allows it"
    elif runs_other_model:
        changes["model_offered"] = f"model {model} is on offer"
    if entry.station_id and entry.has_open_invite(now_s):
        changes["gateway_invited"] = "a new gateway is invited"
    notified_s = max(entry.renewed_s, _get_last_contact_s(round_state) if rotation.is_announced_by_broker else 0)
    if entry.station_id and notified_s < rotation.before_s:
        changes["keys_retired"] = "the retired server keys are trusted until the next exchange"
    return changes


def _get_notices(entry: RosterEntry, budget_percent: int, now_s: float) -> dict[str, str]:
    """Return the notices by their keys in PROBLEMS."""
    notices = {}
    if budget_percent == 100:
        notices["budget"] = "its byte budget is all but spent: its rounds stop until next month"
    elif budget_percent >= BUDGET_WARNING_PERCENT:
        notices["budget"] = f"{budget_percent}% of its byte budget is used"
    remaining_s = (entry.certificate_expires_s or math.inf) - now_s
    if remaining_s <= 0:
        notices["certificate"] = "its certificate has expired"
    elif remaining_s < EXPIRY_WARNING_S:
        notices["certificate"] = f"its certificate expires in {remaining_s / DAY_S:.0f} days"
    return notices


def _to_datetime(time_s: float | None) -> datetime | None:
    return datetime.fromtimestamp(int(time_s), UTC) if time_s else None
