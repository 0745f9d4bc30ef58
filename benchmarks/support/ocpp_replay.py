"""Converts a simulated load manager's run to OCPP 1.6 traffic, and records it as a live station does."""

import math
from collections import defaultdict
from datetime import UTC, datetime
from operator import itemgetter

import numpy as np

from fedgame_edge.ingest.sources.source import record_ocpp
from fedgame_edge.storage.recorder import Recorder
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.resampling import SLOT_S

SAMPLE_INTERVAL_S = 900  # of the clock-aligned meter values


def _format_time(time_s):
    return datetime.fromtimestamp(time_s, UTC).isoformat()


def _create_profile_call(limit_kw):
    if math.isinf(limit_kw):
        return [2, "profile", "ClearChargingProfile", {"id": 1}]
    periods = [{"startPeriod": 0, "limit": round(1000 * limit_kw, 1)}]
    profile = {
        "chargingProfileId": 1,
        "stackLevel": 0,
        "chargingProfilePurpose": "TxProfile",
        "chargingProfileKind": "Relative",
        "chargingSchedule": {"chargingRateUnit": "W", "chargingSchedulePeriod": periods},
    }
    return [2, "profile", "SetChargingProfile", {"connectorId": 1, "csChargingProfiles": profile}]


def _iter_session_frames(transaction_id, deliveries, unplugged_s, register_wh):
    """Yield the time and the frame of each message of one session. `register_wh` is the value at its start."""

    def create_call(time_s, action, **payload):
        return time_s, [2, f"{transaction_id}", action, {"timestamp": _format_time(time_s), **payload}]

    start_s, end_s = deliveries[0].start_s, deliveries[-1].end_s
    yield create_call(start_s, "StartTransaction", connectorId=1, idTag="card", meterStart=round(register_wh))
    yield start_s, [3, f"{transaction_id}", {"transactionId": transaction_id, "idTagInfo": {"status": "Accepted"}}]
    limit_kw = math.inf
    for delivery in deliveries:
        if not math.isclose(delivery.limit_kw, limit_kw):
            limit_kw = delivery.limit_kw
            yield delivery.start_s, _create_profile_call(limit_kw)
        register_wh += 1000 * delivery.energy_kwh
        sample_s = math.ceil(round(delivery.end_s, 3) / SAMPLE_INTERVAL_S) * SAMPLE_INTERVAL_S
        if sample_s < unplugged_s and (delivery.end_s == end_s or delivery.end_s > sample_s - 1e-3):
            values = [{"timestamp": _format_time(sample_s), "sampledValue": [{"value": f"{register_wh:.0f}"}]}]
            payload = {"connectorId": 1, "transactionId": transaction_id, "meterValue": values}
            yield sample_s, [2, "sample", "MeterValues", payload]
    if end_s < unplugged_s - 1:
        yield create_call(end_s, "StatusNotification", connectorId=1, errorCode="NoError", status="SuspendedEV")
    yield create_call(unplugged_s, "StopTransaction", transactionId=transaction_id, meterStop=round(register_wh))


def list_frames(sessions, managed):
    """Return the sorted time, charger and frame of each message. Each car takes the first charger that is free."""
    deliveries_by_car = defaultdict(list)
    for delivery in managed.deliveries:
        deliveries_by_car[delivery.car].append(delivery)
    free_from_s, registers_wh, frames = defaultdict(float), defaultdict(float), []
    for car in sorted(deliveries_by_car, key=sessions.plugged_in_s.__getitem__):
        deliveries, unplugged_s = deliveries_by_car[car], float(sessions.unplugged_s[car])
        charger = next(index for index in range(len(free_from_s) + 1) if free_from_s[index] < deliveries[0].start_s)
        session_frames = _iter_session_frames(car + 1, deliveries, unplugged_s, registers_wh[charger])
        frames += [(time_s, f"charger{charger}", frame) for time_s, frame in session_frames]
        free_from_s[charger] = unplugged_s
        registers_wh[charger] += 1000 * sum(delivery.energy_kwh for delivery in deliveries)
    for charger in free_from_s:
        for time_s in np.arange(managed.load.start_s, managed.load.end_s, DAY_S).tolist():
            frames.append((time_s, f"charger{charger}", [2, "heartbeat", "Heartbeat", {}]))
    return sorted(frames, key=itemgetter(0))


class OcppRecord:
    """A station's record, which receives no frame before its time."""

    def __init__(self, state_directory):
        self._state = StateDirectory(state_directory)
        self._recorder = Recorder(self._state.load, lambda: DAY_S)
        self._recorded_until_s = 0

    def read_inputs(self, frames, start_s, now_s):
        """Record the new `frames` up to `now_s`. Return the load, the sessions and the limits from `start_s`."""
        for time_s, charger, frame in frames:
            if self._recorded_until_s < time_s <= now_s:
                record_ocpp(self._recorder, charger, frame, time_s)
        self._recorded_until_s = now_s
        self._recorder.flush_readings()
        sessions = self._state.sessions
        load = self._state.load.read_load(start_s, now_s, SLOT_S)
        return load, sessions.read_sessions(start_s, now_s, now_s), sessions.read_limits(start_s, now_s)

    def close(self):
        self._recorder.close()
        self._state.database.close()
