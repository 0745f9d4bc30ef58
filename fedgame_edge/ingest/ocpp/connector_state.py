"""Updates a connector's sessions and idle state for one OCPP event.

A session opens at a start event, or at the first event of a transaction whose start was missed. It closes at its end
event, or when the connector is free. A connector is idle between sessions, and while its status implies no energy flow.
"""

from fedgame_edge.schema.checkpoints import CALL_ID_PREFIX, Charger, ChargingSession, Connector, OcppEvent
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.meters import charging_profiles
from fedgame_edge.timeseries.meters.readings import ChargeState, PlugState, Reading, ReadingKind

HOUR_S = 3600
MAX_STORED_SESSIONS = 8
START_TOLERANCE_S = 2
START_GRACE_S = 60
EPSILON_S = 0.002  # orders a start after the previous stop, which may have the same timestamp and another value
MAX_IDLE_TIMEOUT_S = 31 * DAY_S


def compute_idle_timeout_s(charger: Charger) -> float:
    """Return how long an idle reading is valid. Only regular heartbeats make a charger's failure detectable."""
    if charger.heartbeat_interval_s is None:
        return MAX_IDLE_TIMEOUT_S
    return min(max(2.5 * charger.heartbeat_interval_s, HOUR_S), MAX_IDLE_TIMEOUT_S)


class ConnectorUpdate:
    """Applies an `event` with corrected timestamps to `charger`, and collects the resulting `readings`."""

    def __init__(self, charger_id: str, charger: Charger, number: str, event: OcppEvent) -> None:
        self._meter = f"{charger_id}/{number}"
        self._is_main_meter = number == "0"
        self.charger = charger
        self.connector = charger.connectors.setdefault(number, Connector())
        self.event = event
        self._time_s = event.time_s or 0
        self.readings: list[Reading] = []
        self.states: list[Reading] = []

    def start_session(self, time_s: float) -> ChargingSession:
        connector = self.connector
        for session in connector.sessions:
            if abs(session.start_s - time_s) < START_TOLERANCE_S:
                return session
        if not connector.sessions and not connector.idle_recorded_s and time_s % HOUR_S:
            # Mark the start of a new connector's first hour as idle, so that the hour is complete.
            self.emit_reading(ReadingKind.IDLE, time_s // HOUR_S * HOUR_S, HOUR_S)
        self.emit_reading(ReadingKind.SESSION_START, time_s + EPSILON_S, 0)
        self._emit_plug_state(time_s + EPSILON_S, PlugState.PLUGGED_IN)
        return self._open_session(time_s)

    def _open_session(self, time_s: float) -> ChargingSession:
        connector = self.connector
        session = ChargingSession(time_s)
        connector.sessions = sorted([*connector.sessions, session], key=lambda each: each.start_s)
        del connector.sessions[:-MAX_STORED_SESSIONS]
        if time_s >= connector.state_s - START_GRACE_S:
            self._retract_idle_reading(time_s)
            connector.is_paused = False
            connector.state_s = max(connector.state_s, time_s)
        return session

    def find_or_open_session(self) -> ChargingSession | None:
        """Return the event's session. Open it if its start was missed."""
        event, connector = self.event, self.connector
        session = connector.find_session_at(self._time_s)
        if event.has_unique_transaction and not event.starts_session:
            known = connector.find_session_by_transaction(event.transaction)
            session = known if known and (not session or session.has_transaction()) else session
        if event.transaction and not self._is_main_meter and self._is_new_transaction(session):
            first_s = min((sample.time_s or 0 for sample in event.samples), default=self._time_s)
            if event.samples or event.ends_session:
                self._end_idle_period(first_s)
                self._emit_plug_state(first_s - EPSILON_S, PlugState.CONNECTED)
                session = self._open_session(first_s)
            else:
                session = self.start_session(first_s)
        if session:
            if event.transaction:
                session.add_id(event.transaction)
            elif event.starts_session:
                session.add_id(CALL_ID_PREFIX + event.message_id)
            if event.has_unique_transaction and event.plug:
                session.plug = event.plug
        return session

    def _is_new_transaction(self, session: ChargingSession | None) -> bool:
        if session is None:
            return True
        if self.event.starts_session or self.event.transaction in session.ids:
            return False
        if self.event.has_unique_transaction and session.has_transaction():
            return True
        return not session.is_open and self._time_s > self.connector.state_s + START_GRACE_S

    def update_state(self, session: ChargingSession | None) -> None:
        event = self.event
        if event.ends_session:
            if session:
                self._close_session(session)
            self._pause_charging(is_latest=session is None or session is self.connector.sessions[-1])
        elif event.state and not self._is_main_meter and not self._is_other_plug(session):
            self.emit_state(ReadingKind.CHARGE_STATE, self._time_s, event.charge_state, ChargeState.OTHER)
            # A status from just before a start is often timestamped, or sent, just after it.
            has_just_started = session and session.is_open and self._time_s - session.start_s < START_GRACE_S
            if event.state == "charging":
                self.resume_charging(self._time_s)
            elif not has_just_started or event.has_unique_transaction:
                if session and event.state == "free":
                    self._close_session(session)
                self._pause_charging(is_latest=self._time_s >= self.connector.state_s)

    def _close_session(self, session: ChargingSession) -> None:
        if session.is_open or self.event.ends_session:
            self._emit_plug_state(max(self._time_s, session.start_s + 2 * EPSILON_S), PlugState.UNPLUGGED)
        self.emit_state(ReadingKind.CHARGE_STATE, self._time_s, ChargeState.OTHER, ChargeState.OTHER)
        session.is_open = False

    def _is_other_plug(self, session: ChargingSession | None) -> bool:
        """While one plug of an EVSE charges, the other plugs report that they are unavailable."""
        plug = self.event.plug
        return session is not None and session.is_open and plug is not None and session.plug not in (None, plug)

    def _pause_charging(self, is_latest: bool) -> None:
        self.emit_reading(ReadingKind.IDLE, self._time_s, compute_idle_timeout_s(self.charger))
        if not is_latest:
            return
        connector = self.connector
        connector.is_paused = True
        connector.state_s = max(connector.state_s, self._time_s)
        if connector.idle_recorded_s > self._time_s:  # a backlog may have retracted that idle reading
            self.emit_reading(ReadingKind.IDLE, connector.idle_recorded_s, compute_idle_timeout_s(self.charger))
        connector.idle_recorded_s = max(connector.idle_recorded_s, self._time_s)

    def resume_charging(self, time_s: float) -> None:
        if time_s >= self.connector.state_s:
            self.emit_state(ReadingKind.CHARGE_STATE, time_s, ChargeState.OTHER, ChargeState.OTHER)
            self._end_idle_period(time_s)
            self._retract_idle_reading(time_s)
            self.connector.is_paused = False
            self.connector.state_s = time_s

    def _retract_idle_reading(self, time_s: float) -> None:
        """Cancel the idle reading of a reconnected charger whose backlog shows that it was charging at `time_s`."""
        if self.connector.is_idle and self.connector.idle_recorded_s > max(time_s, self.connector.state_s):
            self.emit_reading(ReadingKind.IDLE, self.connector.idle_recorded_s, 0)

    def _end_idle_period(self, time_s: float) -> None:
        connector = self.connector
        if connector.is_idle:
            # End before `time_s`, to keep a power sample of the same second, but not before the idle period began.
            has_just_begun = time_s - EPSILON_S <= connector.idle_recorded_s <= time_s
            self.emit_reading(ReadingKind.IDLE, connector.idle_recorded_s if has_just_begun else time_s - EPSILON_S, 0)

    def emit_reading(self, kind: ReadingKind, time_s: float, value: float) -> None:
        self.readings.append(Reading(self._meter, kind, time_s, value))

    def emit_state(self, kind: ReadingKind, time_s: float, value: float, default: float | None = None) -> None:
        state = Reading(self._meter, kind, time_s, float(value))
        self.states += charging_profiles.update_state(self.connector, state, default)

    def _emit_plug_state(self, time_s: float, state: PlugState) -> None:
        if not self._is_main_meter:
            self.states.append(Reading(self._meter, ReadingKind.PLUG_STATE, time_s, state))
