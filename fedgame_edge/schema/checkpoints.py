"""The state that a live source stores with its readings, to resume from after a restart."""

from typing import Literal

from fedgame_edge.util.serialization import keyed_field, serializable

MAX_SESSION_ID_COUNT = 4
CALL_ID_PREFIX = "call "  # precedes the message id of an OCPP 1.6 start, whose result gives the transaction id

Quantity = Literal[
    "register_kwh",
    "export_register_kwh",
    "interval_kwh",
    "export_interval_kwh",
    "power_kw",
    "export_power_kw",
    "current_a",
    "export_current_a",
    "voltage_v",
    "offered_kw",
    "offered_a",
]
# "free": no car is connected. "paused": a session may be open, but no energy flows.
ConnectorState = Literal["", "free", "paused", "charging"]


@serializable("cadence", frozen=True)
class SamplingPattern:
    step_s: float = keyed_field("step_s", default=60)
    is_regular: bool = keyed_field("is_regular", default=False)
    on_change: bool = keyed_field("on_change", default=False)
    is_end_labeled: bool = keyed_field("closes", default=False)  # each timestamp is the end of its interval
    # added to end times: an interval labeled 00:14 ends at 00:15
    end_offset_s: float = keyed_field("short_by_s", default=0)


@serializable("learned")
class InferredLogFormat:
    """The format inferred from a log so far. The few lines of the next file may be too few to infer it again."""

    date_order: str = keyed_field("date_order", default="")
    decimal: str = keyed_field("decimal", default="")
    unit: str = keyed_field("unit", default="")
    counts: str = keyed_field("counts", default="")
    columns: dict[str, str] = keyed_field("columns", default_factory=dict)
    sampling: SamplingPattern | None = keyed_field("cadence", default=None)
    is_end_labeled: bool | None = keyed_field("closes", default=None)
    is_final: bool = keyed_field("is_settled", default=False)  # further lines cannot change how values are parsed


@serializable("place")
class LogCheckpoint:
    """A position in a followed log. A hash of the bytes before `offset` identifies the file after any rotation."""

    offset: int = keyed_field("offset", default=0)
    tail_hash: bytes = keyed_field("tail", default=b"")  # hashed, because a log may contain card ids
    header: str = keyed_field("header", default="")
    id: str = keyed_field("id", default="")  # the source id, which survives a rename; release 0.1.0 stored none
    given_options: str = keyed_field("given", default="")  # the options that the user gave
    effective_options: str = keyed_field("reading", default="")  # the given and the inferred options
    reread_count: int = keyed_field("times_reread", default=0)
    table_offset: int = keyed_field("table_offset", default=0)  # the byte offset of the current header
    was_rotated: bool = keyed_field("was_rotated", default=False)
    inferred: InferredLogFormat = keyed_field("learned", default_factory=InferredLogFormat)
    # for each series: time, value, duration, time...
    last_rows: dict[str, list[float | None]] = keyed_field("last_rows", default_factory=dict)
    # for each station, the end times of its overlapping sessions
    lane_ends_s: dict[str, list[float]] = keyed_field("lane_ends_s", default_factory=dict)
    # a rewritten file may repeat the sessions that ended by this time
    sessions_until_s: float = keyed_field("sessions_until_s", default=0)

    @property
    def has_read(self) -> bool:
        """Whether any row has been read. `offset` is not enough, because a rotation or a reread resets it."""
        return bool(self.offset or self.was_rotated or self.reread_count)

    @property
    def record_options(self) -> str:
        """The options for the log's `SourceTag`. They differ after each reread, which supersedes the earlier rows."""
        return self.effective_options + (f" (reading {self.reread_count + 1})" if self.reread_count else "")

    def start_next_file(self) -> None:
        self.inferred.is_final = bool(self.effective_options)
        self.was_rotated = True
        self.offset = 0
        self.table_offset = 0
        self.sessions_until_s = max((max(ends_s, default=0) for ends_s in self.lane_ends_s.values()), default=0)

    def reset_rows(self) -> None:
        """Clear the row state before the log is read again."""
        self.reread_count += 1
        self.sessions_until_s = 0
        self.last_rows = {}
        self.lane_ends_s = {}


@serializable("twins")
class MeterAliases:
    """Topics that report one meter. Stored, so that its name does not depend on message order after a restart."""

    canonical_names: dict[str, str] = keyed_field("first_of", default_factory=dict)  # by the later-received alias


@serializable("sample", frozen=True)
class OcppSample:
    time_s: float | None = keyed_field("time_s")
    quantity: Quantity = keyed_field("quantity")
    value: float = keyed_field("value")  # converted from the unit that the charger reports
    context: str = keyed_field("context")
    is_only_context: bool = keyed_field("alone", default=True)  # no other context reports this quantity at this time
    at_inlet: bool = keyed_field("at_inlet", default=False)  # measured at the charger's supply, not at the outlet
    from_current: bool = keyed_field("from_current", default=False)  # a power computed from current and voltage
    # computed from a current with no phase and no voltage
    is_approximate: bool = keyed_field("is_rough", default=False)


@serializable("event", frozen=True)
class OcppEvent:
    message_id: str = keyed_field("message_id")
    action: str = keyed_field("action")  # empty for a result
    connector: int | None = keyed_field("connector", default=None)  # OCPP 2 calls it an EVSE
    # OCPP 2: a socket or cable of the EVSE; only one charges at a time
    plug: int | None = keyed_field("plug", default=None)
    transaction: str | None = keyed_field("transaction", default=None)
    time_s: float | None = keyed_field("time_s", default=None)
    starts_session: bool = keyed_field("starts", default=False)
    ends_session: bool = keyed_field("ends", default=False)
    state: ConnectorState = keyed_field("state", default="")
    heartbeat_s: float | None = keyed_field("heartbeat_s", default=None)
    samples: list[OcppSample] = keyed_field("samples", default_factory=list)
    charge_state: int = keyed_field("charge_state", default=0)  # a `ChargeState`

    @property
    def newest_s(self) -> float | None:
        """The latest timestamp in the event. For a live message, it is the send time."""
        times_s = [self.time_s, *(sample.time_s for sample in self.samples)]
        return max((time_s for time_s in times_s if time_s is not None), default=None)

    @property
    def has_unique_transaction(self) -> bool:
        """In OCPP 2 the charger assigns the id. In 1.6 the central system does, and some use -1 for every session."""
        return self.action == "TransactionEvent" and self.transaction is not None


@serializable("arrived", frozen=True)
class ReceivedEvent:
    event: OcppEvent = keyed_field("event")
    received_s: float = keyed_field("received_s")


@serializable("lateness", frozen=True)
class MessageDelay:
    received_s: float = keyed_field("received_s")
    delay_s: float = keyed_field("late_s")


@serializable("charging_session")
class ChargingSession:
    start_s: float = keyed_field("start_s")
    start_kwh: float | None = keyed_field("start_kwh", default=None)
    is_open: bool = keyed_field("is_open", default=True)
    ids: list[str] = keyed_field("ids", default_factory=list)  # of the transaction, and of the calls that started it
    # the contexts whose values count from the session's start
    zero_based_contexts: list[str] = keyed_field("from_zero", default_factory=list)
    plug: int | None = keyed_field("plug", default=None)
    has_periodic_intervals: bool = keyed_field("has_periodic_intervals", default=False)
    # energy of clock-aligned intervals before the first periodic one
    aligned_kwh: float = keyed_field("aligned_kwh", default=0)
    # the connector's register before the opening value
    before_kwh: float | None = keyed_field("before_kwh", default=None)
    opened_at_false_zero: bool = keyed_field("opened_at_false_zero", default=False)

    def add_id(self, new_id: str) -> None:
        if new_id not in self.ids:
            self.ids = [*self.ids, new_id][-MAX_SESSION_ID_COUNT:]

    def has_transaction(self) -> bool:
        return any(not each.startswith(CALL_ID_PREFIX) for each in self.ids)


@serializable("flow")
class PowerFlow:
    """The latest power. Import and export may arrive in separate messages."""

    time_s: float = keyed_field("time_s", default=0)
    import_kw: float = keyed_field("import_kw", default=0)
    export_kw: float = keyed_field("export_kw", default=0)

    @property
    def net_kw(self) -> float:
        return self.import_kw - self.export_kw


@serializable("connector")
class Connector:
    sessions: list[ChargingSession] = keyed_field("sessions", default_factory=list)  # the latest few, in time order
    last_kwh: float | None = keyed_field("last_kwh", default=None)
    last_kwh_s: float = keyed_field("last_kwh_s", default=0)
    last_positive_kwh: float = keyed_field("last_positive_kwh", default=0)  # any reading of 0 may be false
    peak_kw: float = keyed_field("peak_kw", default=0)  # the register's highest rate, excluding increases from 0
    flow: PowerFlow = keyed_field("flow", default_factory=PowerFlow)
    is_paused: bool | None = keyed_field("is_paused", default=None)  # None until the charger reports a status
    state_s: float = keyed_field("state_s", default=0)  # when `is_paused` or a session last changed
    idle_recorded_s: float = keyed_field("idle_noted_s", default=0)
    has_register_changed: bool = keyed_field("register_moves", default=False)
    reports_power: bool = keyed_field("reports_power", default=False)
    reports_outlet: bool = keyed_field("reports_outlet", default=False)
    reports_inlet_only: bool = keyed_field("reports_inlet_only", default=False)
    # buffered until it is certain that no outlet values arrive
    inlet_samples: list[OcppSample] = keyed_field("inlet_samples", default_factory=list)
    states: dict[str, float] = keyed_field("states", default_factory=dict)  # the last reported, by `ReadingKind` value

    @property
    def has_open_session(self) -> bool:
        return bool(self.sessions) and self.sessions[-1].is_open

    @property
    def is_idle(self) -> bool:
        if self.is_paused is None:
            return bool(self.sessions) and not self.has_open_session
        return self.is_paused

    def find_session_at(self, time_s: float) -> ChargingSession | None:
        """Return the last session that started by `time_s`, even if it has ended."""
        return next((each for each in reversed(self.sessions) if each.start_s <= time_s + 1), None)

    def find_session_by_transaction(self, transaction: str | None) -> ChargingSession | None:
        return next((each for each in reversed(self.sessions) if transaction in each.ids), None)


@serializable("charger_clock")
class ChargerClock:
    error_s: float = keyed_field("error_s", default=0)  # charger time minus true time, at the last detected error
    is_wrong: bool = keyed_field("is_wrong", default=False)
    is_checked: bool = keyed_field("is_checked", default=False)  # a live message has shown whether it is right
    last_received_s: float = keyed_field("heard_s", default=0)
    # A late message is part of a backlog if it is dated after `backlog_from_s` and arrives before `backlog_until_s`.
    backlog_from_s: float = keyed_field("backlog_from_s", default=0)
    backlog_until_s: float = keyed_field("backlog_until_s", default=0)
    # among the late messages since the last live one
    min_delay: MessageDelay | None = keyed_field("least_late", default=None)
    pending_events: list[ReceivedEvent] = keyed_field("waiting", default_factory=list)

    @property
    def current_error_s(self) -> float:
        return self.error_s if self.is_wrong else 0


@serializable("charging_profile", frozen=True)
class ChargingProfile:
    connector: float = keyed_field("connector")  # 0 for the whole charger
    id: float = keyed_field("id")
    stack_level: float = keyed_field("stack_level")
    purpose: str = keyed_field("purpose")
    is_current: bool = keyed_field("is_current")  # its limits are in A, and otherwise in W
    periods: list[list[float]] = keyed_field("periods")  # each has its offset in seconds, and its limit
    received_s: float = keyed_field("received_s")
    start_s: float | None = keyed_field("start_s")  # None if it starts with each session
    duration_s: float = keyed_field("duration_s")  # 0 if it has no end
    recurrence_s: float = keyed_field("recurrence_s")
    valid_from_s: float | None = keyed_field("valid_from_s")
    valid_until_s: float | None = keyed_field("valid_until_s")


@serializable("charger")
class Charger:
    connectors: dict[str, Connector] = keyed_field("connectors", default_factory=dict)
    clock: ChargerClock = keyed_field("clock", default_factory=ChargerClock)
    clock_recorded_s: float = keyed_field("clock_noted_s", default=0)
    booted_s: float = keyed_field("booted_s", default=0)
    last_heartbeat_s: float = keyed_field("last_heartbeat_s", default=0)
    heartbeat_gap_s: float = keyed_field("heartbeat_gap_s", default=0)  # between the last two heartbeats
    heartbeat_interval_s: float | None = keyed_field("rhythm_s", default=None)  # None until it is known
    unused_recorded_s: float = keyed_field("unused_noted_s", default=0)
    profiles: list[ChargingProfile] = keyed_field("profiles", default_factory=list)


@serializable("ledger")
class OcppCheckpoint:
    chargers: dict[str, Charger] = keyed_field("chargers", default_factory=dict)
