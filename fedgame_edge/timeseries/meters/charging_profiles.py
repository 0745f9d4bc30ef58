"""Tracks the OCPP charging profiles that a back office has set, and computes each connector's limit from them.

A transaction's profile overrides a default profile, and within one purpose the highest stack level applies. The
charger's maximum applies as well, and is assumed to be shared equally among the cars that charge.
"""

import math
from collections.abc import Callable
from typing import Any

from fedgame_edge.schema.checkpoints import Charger, ChargingProfile, Connector
from fedgame_edge.timeseries.load_series import DAY_S, WEEK_S
from fedgame_edge.timeseries.meters.readings import NO_LIMIT, Reading, ReadingKind
from fedgame_edge.util.errors import InputError

PROFILE_ACTIONS = ("SetChargingProfile", "ClearChargingProfile")
PROFILE_FIELDS = {
    *("connectorId", "evseId", "id", "chargingProfileId", "chargingProfile", "csChargingProfiles", "stackLevel"),
    *("chargingProfilePurpose", "chargingProfileKind", "chargingProfileCriteria", "recurrencyKind", "validFrom"),
    *("validTo", "chargingSchedule", "startSchedule", "duration", "chargingRateUnit", "chargingSchedulePeriod"),
    *("startPeriod", "limit"),
}
_MAX_PROFILES = 32  # of one charger
_MAX_PERIODS = 200
_START_TOLERANCE_S = 60  # between a session's start and the arrival of its profile
_TRANSACTION, _DEFAULT = "TxProfile", "TxDefaultProfile"
_MAXIMUM_PURPOSES = ("ChargePointMaxProfile", "ChargingStationMaxProfile", "ChargingStationExternalConstraints")


def apply_profile_call(
    charger: Charger, action: str, payload: Any, received_s: float, parse_time: Callable[[Any], float | None]
) -> None:
    """Apply a call of `PROFILE_ACTIONS`, in the form of OCPP 1.6 or 2."""
    try:
        if action == "ClearChargingProfile":
            charger.profiles = [each for each in charger.profiles if not _is_cleared(each, payload)]
            return
        new = _parse_profile(payload, received_s, parse_time)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"the message is not a valid {action} call") from error
    key = new.connector, new.purpose, new.stack_level
    # Many back offices reuse one id for every connector, so an id is unique only within a connector.
    kept = [
        each
        for each in charger.profiles
        if (each.connector, each.purpose, each.stack_level) != key and (each.id, each.connector) != (new.id, key[0])
    ]
    charger.profiles = [*kept, new][-_MAX_PROFILES:]


def _parse_profile(payload: Any, received_s: float, parse_time: Callable[[Any], float | None]) -> ChargingProfile:
    profile = payload.get("csChargingProfiles") or payload["chargingProfile"]
    schedule = profile["chargingSchedule"]
    schedule = schedule[0] if isinstance(schedule, list) else schedule  # the others are alternatives for the car
    periods = sorted(
        [float(each.get("startPeriod", 0)), min(float(each.get("limit", NO_LIMIT)), NO_LIMIT)]
        for each in schedule["chargingSchedulePeriod"][:_MAX_PERIODS]
    )
    duration_s = float(schedule.get("duration") or 0)
    numbers = (
        float(payload.get("connectorId", payload.get("evseId", 0))),
        float(profile.get("chargingProfileId", profile.get("id", 0))),
        float(profile.get("stackLevel", 0)),
    )
    if not all(map(math.isfinite, (duration_s, *numbers, *(value for period in periods for value in period)))):
        raise ValueError("a profile's numbers must be finite")
    kind = profile.get("chargingProfileKind")
    return ChargingProfile(
        *numbers,
        purpose=str(profile["chargingProfilePurpose"])[:40].encode(errors="replace").decode(),
        is_current=schedule["chargingRateUnit"] == "A",
        periods=periods,
        received_s=received_s,
        start_s=None if kind == "Relative" else parse_time(schedule.get("startSchedule")),
        duration_s=duration_s,
        recurrence_s=(WEEK_S if profile.get("recurrencyKind") == "Weekly" else DAY_S) if kind == "Recurring" else 0,
        valid_from_s=parse_time(profile.get("validFrom")),
        valid_until_s=parse_time(profile.get("validTo")),
    )


def _is_cleared(profile: ChargingProfile, payload: Any) -> bool:
    if (profile_id := payload.get("id", payload.get("chargingProfileId"))) is not None:
        return profile.id == float(profile_id)
    criteria = payload.get("chargingProfileCriteria") or payload
    fields = {
        "connectorId": profile.connector,
        "evseId": profile.connector,
        "chargingProfilePurpose": profile.purpose,
        "stackLevel": profile.stack_level,
    }
    return all(criteria.get(key) in (None, value) for key, value in fields.items())


def update_state(connector: Connector, state: Reading, default: float | None = None) -> list[Reading]:
    """Return `state` if its value has changed. `default` is the value before the first one of its kind."""
    if connector.states.get(str(state.kind.value), default) == state.value:
        return []
    connector.states[str(state.kind.value)] = state.value
    return [state]


def update_profile_limits(charger_id: str, charger: Charger, time_s: float) -> list[Reading]:
    """Return a reading for each limit of an open session that has changed by `time_s`."""
    connectors = {number: each for number, each in charger.connectors.items() if each.has_open_session}
    charger.profiles = [  # each flush writes them, so those of past transactions are deleted
        each
        for each in charger.profiles
        if each.purpose != _TRANSACTION or f"{each.connector:g}" in connectors or each.received_s > time_s - 3600
    ]
    charging_count = max(1, sum(not connector.is_paused for connector in connectors.values()))
    readings = []
    for number, connector in connectors.items():
        start_s = connector.sessions[-1].start_s
        active: dict[str, tuple[ChargingProfile, float]] = {}  # by purpose
        for profile in sorted(charger.profiles, key=lambda each: (each.stack_level, each.connector)):
            is_expired = profile.purpose == _TRANSACTION and profile.received_s < start_s - _START_TOLERANCE_S
            is_relevant = profile.connector in (0, int(number)) and not is_expired
            if is_relevant and (limit := _get_scheduled_limit(profile, start_s, time_s)) is not None:
                is_shared = profile.purpose in _MAXIMUM_PURPOSES and not profile.connector and limit < NO_LIMIT
                active[profile.purpose] = profile, limit / charging_count if is_shared else limit
        if _TRANSACTION in active:
            active.pop(_DEFAULT, None)
        for kind, is_current, factor in ((ReadingKind.PROFILE_A, True, 1), (ReadingKind.PROFILE_KW, False, 0.001)):
            limits = [each for profile, each in active.values() if profile.is_current == is_current and each < NO_LIMIT]
            state = Reading(f"{charger_id}/{number}", kind, time_s, factor * min(limits) if limits else NO_LIMIT)
            readings += update_state(connector, state, NO_LIMIT)
    return readings


def _get_scheduled_limit(profile: ChargingProfile, session_start_s: float, time_s: float) -> float | None:
    """Return the limit in the profile's unit, or None if the profile does not apply at `time_s`."""
    elapsed_s = time_s - (session_start_s if profile.start_s is None else profile.start_s)
    if (
        not (profile.valid_from_s or 0) <= time_s < (profile.valid_until_s or math.inf)
        or elapsed_s < -_START_TOLERANCE_S
    ):
        return None
    elapsed_s = max(elapsed_s, 0) % (profile.recurrence_s or math.inf)
    if elapsed_s >= (profile.duration_s or math.inf):
        return None
    return next((limit for offset_s, limit in reversed(profile.periods) if offset_s <= elapsed_s), None)
