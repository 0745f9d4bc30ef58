"""Converts OCPP frames to readings, and tracks each charger's state. No I/O.

Each connector is a meter, named `CHARGER/NUMBER`. Readings are keyed by time, so duplicate and late frames are
harmless. `fedgame_edge.timeseries` validates their values. The steps for one frame:

1. `messages` parses it into events.
2. `charger_clock` corrects their timestamps.
3. This module assigns each event to a connector, and treats any call as proof that the charger is online.
4. `connector_state` updates the connector's sessions and state, and `measurements` converts its samples.
"""

from datetime import tzinfo
from functools import partial
from typing import Any, NamedTuple

from fedgame_edge.ingest.ocpp import charger_clock
from fedgame_edge.ingest.ocpp.connector_state import compute_idle_timeout_s
from fedgame_edge.ingest.ocpp.measurements import MeasurementUpdate
from fedgame_edge.ingest.ocpp.messages import is_profile_call, parse_frame
from fedgame_edge.schema.checkpoints import CALL_ID_PREFIX, Charger, Connector, OcppCheckpoint, OcppEvent
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.meters import charging_profiles
from fedgame_edge.timeseries.meters.readings import Reading, ReadingKind
from fedgame_edge.timeseries.meters.registers import MAX_SESSION_KWH
from fedgame_edge.timeseries.resampling import EARLIEST_S, LATEST_S
from fedgame_edge.util.errors import InputError

MAX_CHARGERS = 2000
MAX_CONNECTORS = 256
MAX_ID_CHARACTERS = 200
REPORT_INTERVAL_S = 240  # between two readings that a connector is still idle, or a clock still wrong


class FrameResult(NamedTuple):
    readings: list[Reading]
    states: list[Reading]  # of sessions and limits
    warning: str = ""  # why the readings may be inaccurate


def process_frame(
    checkpoint: OcppCheckpoint, charger_id: str, frame: Any, received_s: float, zone: tzinfo | None = None
) -> FrameResult:
    """Process a charger's call, or a result or profile sent to it. `zone` applies to timestamps with no offset."""
    if not EARLIEST_S + charger_clock.MAX_BACKLOG_S <= received_s < LATEST_S - 2 * DAY_S:
        raise InputError("the frame's receive time must be between 2000 and 2100: check the system clock")
    parse_time = partial(charger_clock.parse_timestamp, zone=zone, received_s=received_s)
    if is_profile_call(frame):  # it does not show that the charger is online
        charger = _get_or_create_charger(checkpoint, charger_id)
        charging_profiles.apply_profile_call(charger, frame[2], frame[3], received_s, parse_time)
        return FrameResult([], charging_profiles.update_profile_limits(charger_id, charger, received_s))
    events = parse_frame(frame, parse_time)
    if any(not 0 <= (event.connector or 0) < MAX_CONNECTORS for event in events):
        raise InputError(f"the frame's connector id must be from 0 to {MAX_CONNECTORS - 1}")
    charger = _get_or_create_charger(checkpoint, charger_id)
    timed_events = []
    for event in events:
        is_stale = _has_stale_register(charger, event)
        timed_events += charger_clock.process_event(charger.clock, event, received_s, is_stale)
    result = _apply_events(charger_id, charger, timed_events)
    if events[0].action:
        _track_heartbeats(charger, events[0], received_s)
        result.readings.extend(_renew_idle_readings(charger_id, charger, received_s))
    result.states.extend(charging_profiles.update_profile_limits(charger_id, charger, received_s))
    return result


def flush_pending_events(checkpoint: OcppCheckpoint, charger_id: str) -> FrameResult:
    """Accept the events that wait for a later message. Call this at the end of a log."""
    charger = checkpoint.chargers[charger_id]
    return _apply_events(charger_id, charger, charger_clock.release_pending_events(charger.clock))


def _get_or_create_charger(checkpoint: OcppCheckpoint, charger_id: str) -> Charger:
    if charger_id not in checkpoint.chargers:
        if not 0 < len(charger_id) <= MAX_ID_CHARACTERS or not charger_id.isprintable():
            raise InputError(f"a charger id must have 1 to {MAX_ID_CHARACTERS} printable characters")
        if len(checkpoint.chargers) >= MAX_CHARGERS:
            raise InputError(f"a site can have at most {MAX_CHARGERS} chargers")
        checkpoint.chargers[charger_id] = Charger()
    return checkpoint.chargers[charger_id]


def _apply_events(charger_id: str, charger: Charger, events: list[charger_clock.TimedEvent]) -> FrameResult:
    readings = []
    states = []
    warning = ""
    for event, received_s, clock_error_s in events:
        if not event.action:
            _apply_call_result(charger, event)
        number = _find_connector(charger, event)  # None for a call result
        if number is None:
            continue
        update = MeasurementUpdate(charger_id, charger, number, event)
        update.apply_event()
        readings += update.readings
        states += update.states
        warning = update.warning or warning
        if clock_error_s and abs(received_s - charger.clock_recorded_s) >= REPORT_INTERVAL_S:
            charger.clock_recorded_s = received_s
            readings.append(Reading(f"{charger_id}/{number}", ReadingKind.CLOCK_ERROR_S, received_s, clock_error_s))
    return FrameResult(readings, states, warning)


def _apply_call_result(charger: Charger, result: OcppEvent) -> None:
    """Store the heartbeat interval from a boot's result, or the transaction id from an OCPP 1.6 start's result."""
    if result.heartbeat_s and result.heartbeat_s > 0:
        charger.heartbeat_interval_s = result.heartbeat_s
    if not result.transaction:
        return
    for connector in charger.connectors.values():
        if session := connector.find_session_by_transaction(CALL_ID_PREFIX + result.message_id):
            session.ids = [each for each in session.ids if not each.startswith(CALL_ID_PREFIX)]
            session.add_id(result.transaction)


def _find_connector(charger: Charger, event: OcppEvent) -> str | None:
    """Return the event's connector number, or None if it has none or none is assigned yet."""
    has_connector = event.starts_session or event.ends_session or event.has_unique_transaction or event.state
    if not event.samples and not has_connector:
        return None
    if event.connector:
        return str(event.connector)
    connectors = charger.connectors
    if owners := [number for number in connectors if connectors[number].find_session_by_transaction(event.transaction)]:
        return _find_connector_by_register(charger, owners, event)
    if not event.samples and event.action != "StopTransaction":
        return None  # the status of the whole charger, or an authorization before any cable is plugged in
    if event.connector == 0:
        return "0"
    return _find_connector_by_register(charger, list(connectors.keys() - {"0"}) or ["1"], event)


def _find_connector_by_register(charger: Charger, numbers: list[str], event: OcppEvent) -> str:
    """Choose by register: an OCPP 1.6 stop names no connector, and its transaction id may be unknown or shared."""
    register_kwh = _get_register_kwh(event) or 0

    def compute_distance(number: str) -> tuple[bool, bool, float, str]:
        connector = charger.connectors.get(number) or Connector()
        rise_kwh = register_kwh - (connector.last_kwh or 0)
        is_impossible = not -0.01 <= rise_kwh < MAX_SESSION_KWH
        rose_with_no_session = rise_kwh != 0 and not connector.has_open_session
        return is_impossible, rose_with_no_session, abs(rise_kwh), number

    return min(numbers, key=compute_distance)


def _get_register_kwh(event: OcppEvent) -> float | None:
    return next((sample.value for sample in event.samples if sample.quantity == "register_kwh"), None)


def _has_stale_register(charger: Charger, event: OcppEvent) -> bool:
    """Return whether the event's register is below its connector's latest value, as in a backlog."""
    register_kwh = _get_register_kwh(event)
    if register_kwh is None or not charger.clock.is_checked:
        return False
    connector = charger.connectors.get(_find_connector(charger, event) or "")
    if connector is None or connector.last_kwh is None:
        return False
    session = connector.find_session_at((event.newest_s or 0) - charger.clock.current_error_s)
    start_kwh = session.start_kwh if session else None
    return start_kwh is not None and start_kwh <= register_kwh < connector.last_kwh


def _track_heartbeats(charger: Charger, event: OcppEvent, received_s: float) -> None:
    """Infer the heartbeat interval from two similar gaps in a row. A single gap may be an outage or a reconnection."""
    if event.action == "BootNotification":
        charger.booted_s = received_s
    if event.action != "Heartbeat" or received_s <= charger.last_heartbeat_s:
        return
    gap_s = received_s - charger.last_heartbeat_s
    if abs(gap_s - charger.heartbeat_gap_s) <= 0.1 * gap_s:
        charger.heartbeat_interval_s = gap_s
    charger.heartbeat_gap_s = gap_s
    charger.last_heartbeat_s = received_s


def _renew_idle_readings(charger_id: str, charger: Charger, received_s: float) -> list[Reading]:
    """Extend the idle period of each idle connector, because the charger has sent a message."""
    if charger.clock.pending_events:  # a pending event may start a session
        return []
    timeout_s = compute_idle_timeout_s(charger)
    readings = []
    for number, connector in charger.connectors.items():
        if connector.is_idle and received_s - connector.idle_recorded_s >= REPORT_INTERVAL_S:
            connector.idle_recorded_s = received_s
            readings.append(Reading(f"{charger_id}/{number}", ReadingKind.IDLE, received_s, timeout_s))
    # Heartbeats imply no other traffic. Until a connector is known, the main meter is recorded as idle.
    has_only_heartbeats = not charger.connectors and charger.last_heartbeat_s == received_s
    if has_only_heartbeats and received_s - charger.unused_recorded_s >= REPORT_INTERVAL_S:
        charger.unused_recorded_s = received_s
        readings.append(Reading(f"{charger_id}/0", ReadingKind.IDLE, received_s, timeout_s))
    elif charger.connectors and charger.unused_recorded_s:
        charger.unused_recorded_s = 0
        readings.append(Reading(f"{charger_id}/0", ReadingKind.IDLE, received_s, 0))
    return readings
