"""Converts the samples of one OCPP event to its connector's readings.

Registers are normalized to one origin and unit. Import and export power become one signed power. Samples that
duplicate energy, or include more than the car's load, are dropped. A sample that shows energy flow ends an idle period.
"""

from dataclasses import replace

from fedgame_edge.ingest.ocpp.connector_state import EPSILON_S, HOUR_S, START_GRACE_S, ConnectorUpdate
from fedgame_edge.ingest.ocpp.messages import BEGIN, CLOCK_ALIGNED, END, PERIODIC
from fedgame_edge.schema.checkpoints import ChargingSession, OcppSample, PowerFlow
from fedgame_edge.timeseries.meters.readings import ReadingKind
from fedgame_edge.timeseries.meters.registers import MAX_SESSION_KWH
from fedgame_edge.timeseries.outlier_detection import FAST_CHARGER_KW, MAX_CHARGER_KW, PEAK_MARGIN_FACTOR

STANDBY_KW = 0.1
MAX_STORED_CONTEXTS = 8
_NEARLY_ZERO_KWH = 0.1
_POWER_TOLERANCE = 0.1
_OFFER_KINDS = {"offered_kw": ReadingKind.OFFERED_KW, "offered_a": ReadingKind.OFFERED_A}


class MeasurementUpdate(ConnectorUpdate):
    warning = ""  # why the readings may be inaccurate

    def apply_event(self) -> None:
        """Opening values are processed first: they may start a session, and they set the origin of its other values."""
        if self.event.starts_session and self.event.time_s is not None:
            self.start_session(self.event.time_s)
        for sample in self.event.samples:
            if sample.quantity in _OFFER_KINDS and 0 <= sample.value < 10 * MAX_CHARGER_KW:
                self.emit_state(_OFFER_KINDS[sample.quantity], sample.time_s or 0, sample.value)
        samples = self._filter_by_location([each for each in self.event.samples if each.quantity not in _OFFER_KINDS])
        samples.sort(key=lambda sample: (sample.time_s, sample.context != PERIODIC))
        for sample in samples:
            if sample.context == BEGIN and sample.quantity == "register_kwh":
                self._process_opening_value(sample)
        session = self.find_or_open_session()
        for sample in samples:
            self._process_sample(sample)
        self.update_state(session)

    def _filter_by_location(self, samples: list[OcppSample]) -> list[OcppSample]:
        """Inlet samples include the charger's other loads, so they are used only if the outlet is never reported."""
        connector = self.connector
        at_inlet = [sample for sample in samples if sample.at_inlet]
        at_outlet = [sample for sample in samples if not sample.at_inlet]
        if any(sample.context not in (BEGIN, END) and not sample.from_current for sample in at_outlet):
            connector.reports_outlet = True
            connector.inlet_samples = []
        if connector.reports_outlet or not at_inlet:
            return at_outlet
        pending = connector.inlet_samples
        has_two_times = bool(pending) and pending[0].time_s != at_inlet[0].time_s
        if connector.reports_inlet_only or has_two_times or self.event.ends_session or self.event.starts_session:
            connector.reports_inlet_only |= has_two_times
            connector.inlet_samples = []
            return [*pending, *samples]
        connector.inlet_samples = at_inlet
        return at_outlet

    def _process_sample(self, sample: OcppSample) -> None:
        time_s = sample.time_s or 0
        if sample.quantity == "register_kwh":
            if sample.context != BEGIN:
                self._process_register(sample, time_s)
        elif sample.quantity == "export_register_kwh":
            if sample.value >= 0 and (sample.context != BEGIN or sample.is_only_context):  # else a repeated opening
                offset_s = EPSILON_S if sample.context == BEGIN else 0
                self.emit_reading(ReadingKind.EXPORT_REGISTER_KWH, time_s + offset_s, sample.value)
        elif abs(sample.value) < 10 * MAX_CHARGER_KW:
            if sample.quantity in ("power_kw", "export_power_kw"):
                self._process_power(sample, time_s)
            else:
                self._process_interval(sample, time_s)

    def _process_opening_value(self, sample: OcppSample) -> None:
        time_s = sample.time_s or 0
        session = self.connector.find_session_at(time_s)
        if not sample.is_only_context or sample.value < 0:
            return
        # Some chargers repeat the opening value in every message, with the current timestamp.
        if session and session.start_kwh == sample.value and not self.event.starts_session:
            return
        if session is None or abs(session.start_s - time_s) >= START_GRACE_S:
            session = self.start_session(time_s)
        if session.opened_at_false_zero and not sample.value:  # a duplicate start
            return
        if session.start_kwh is None:
            session.before_kwh = self.connector.last_kwh or self.connector.last_positive_kwh
        session.start_kwh = sample.value
        self._emit_register(session.start_s + EPSILON_S, sample.value)

    def _process_register(self, sample: OcppSample, time_s: float) -> None:
        connector = self.connector
        session = connector.find_session_at(time_s)
        register_kwh = sample.value
        is_first_value = session and (self.event.starts_session or connector.last_kwh_s < session.start_s)
        if session and session.start_kwh is None and is_first_value:
            time_s = max(time_s, session.start_s + EPSILON_S)
            self._infer_opening_value(session, register_kwh, time_s)
        if session and session.start_kwh is not None and not session.start_s < self.charger.booted_s <= time_s:
            register_kwh = _normalize_register_kwh(session, session.start_kwh, sample, time_s)
            self._correct_false_zero(session, register_kwh, time_s)
        if register_kwh < 0:
            return
        rise_kwh = register_kwh - (register_kwh if connector.last_kwh is None else connector.last_kwh)
        elapsed_s = time_s - connector.last_kwh_s
        connector.has_register_changed |= rise_kwh > 1e-6
        if connector.last_kwh and 0 < rise_kwh * HOUR_S < FAST_CHARGER_KW * elapsed_s:
            connector.peak_kw = max(connector.peak_kw, rise_kwh * HOUR_S / max(elapsed_s, 60))
        rose_since_pause = connector.last_kwh_s > connector.state_s and elapsed_s > 0
        if connector.is_idle and rose_since_pause and rise_kwh > STANDBY_KW * max(elapsed_s, 600) / HOUR_S:
            self.resume_charging(time_s)
        self._emit_register(time_s, register_kwh)

    def _infer_opening_value(self, session: ChargingSession, first_kwh: float, time_s: float) -> None:
        """Open `session` at 0 if `first_kwh` shows a register reset, or if the previous session opened at 0."""
        if not 0 <= first_kwh <= _compute_max_energy_kwh(session, time_s):
            return
        has_restarted = first_kwh < max(_NEARLY_ZERO_KWH, (self.connector.last_kwh or 0) - _NEARLY_ZERO_KWH)
        opened_at_zero = any(s.start_kwh == 0 and not s.opened_at_false_zero for s in self.connector.sessions[-2:])
        if has_restarted or opened_at_zero:
            self.emit_reading(ReadingKind.SESSION_START, session.start_s + EPSILON_S, 0)
            self._process_opening_value(OcppSample(session.start_s, "register_kwh", 0, BEGIN))
        if not has_restarted and not self.event.starts_session and (self.event.ends_session or not opened_at_zero):
            self.warning = "no opening value of a register that may restart at 0, so a session's energy may be wrong"

    def _correct_false_zero(self, session: ChargingSession, register_kwh: float, time_s: float) -> None:
        """Restore the previous register value if `session` opened at 0 and then continued the lifetime register."""
        connector = self.connector
        before_kwh = session.before_kwh or 0
        has_not_risen = connector.last_positive_kwh in (0, before_kwh)
        is_still_zero = session.start_kwh == connector.last_kwh == 0 and has_not_risen
        continues = 0 < before_kwh <= round(register_kwh, 7) <= before_kwh + _compute_max_energy_kwh(session, time_s)
        if is_still_zero and continues and not self._may_count_from_zero(session, register_kwh, time_s):
            session.opened_at_false_zero = True
            self.emit_reading(ReadingKind.REGISTER_KWH, session.start_s + EPSILON_S, before_kwh)

    def _may_count_from_zero(self, session: ChargingSession, register_kwh: float, time_s: float) -> bool:
        """Return whether `register_kwh` may be the energy of this session alone.

        Two sessions that really opened at 0 prove a per-session register. One may be a new lifetime register, but that
        is assumed only if the value continues it at the connector's known power, and is far too high otherwise.
        """
        connector = self.connector
        before_kwh = session.before_kwh or 0
        earlier = [each for each in connector.sessions if each.start_s < session.start_s and each.start_kwh is not None]
        from_zero = [not each.opened_at_false_zero and (each.start_kwh or 0) <= _NEARLY_ZERO_KWH for each in earlier]
        if before_kwh > _compute_max_energy_kwh(session, time_s) or not all(from_zero[-1:]):
            return False
        expected_kwh = connector.peak_kw * (time_s - session.start_s) / HOUR_S
        continues = abs(register_kwh - before_kwh - expected_kwh) < _POWER_TOLERANCE * expected_kwh
        return sum(from_zero[-2:]) == 2 or not (continues and register_kwh > PEAK_MARGIN_FACTOR * expected_kwh)

    def _emit_register(self, time_s: float, register_kwh: float) -> None:
        register_kwh = round(register_kwh, 7)  # otherwise one value in two units could appear to decrease
        self.connector.last_kwh = register_kwh
        self.connector.last_kwh_s = time_s
        self.connector.last_positive_kwh = register_kwh or self.connector.last_positive_kwh
        self.emit_reading(ReadingKind.REGISTER_KWH, time_s, register_kwh)

    def _process_power(self, sample: OcppSample, time_s: float) -> None:
        connector = self.connector
        if not self._should_use_power(sample):
            return
        is_import = sample.quantity == "power_kw"
        is_repeated = is_import and connector.flow.time_s != time_s and sample.value == connector.flow.import_kw
        flow = connector.flow if connector.flow.time_s == time_s else PowerFlow(time_s)
        flow = replace(flow, import_kw=sample.value) if is_import else replace(flow, export_kw=abs(sample.value))
        connector.flow, net_kw = flow, flow.net_kw
        if connector.is_idle and time_s > connector.state_s and abs(net_kw) > STANDBY_KW:
            if is_repeated:  # some chargers keep sending their last measured power
                return
            self.resume_charging(time_s)
        has_ended = bool(connector.sessions) and not connector.has_open_session
        if has_ended and abs(net_kw) <= STANDBY_KW and time_s > connector.state_s:
            connector.is_paused = True
        self.emit_reading(ReadingKind.POWER_KW, time_s + (EPSILON_S if sample.context == BEGIN else 0), net_kw)

    def _should_use_power(self, sample: OcppSample) -> bool:
        """Power that is derived from current is used only if the connector measures neither power nor energy."""
        connector = self.connector
        nonzero = [each for each in self.event.samples if each.value]
        connector.reports_power |= not sample.from_current and sample.value != 0
        if connector.reports_power or connector.has_register_changed:
            return not sample.from_current
        if not sample.from_current:
            return not any(each.from_current for each in nonzero)
        if any(each.quantity in ("power_kw", "interval_kwh") and not each.from_current for each in nonzero):
            return False
        if sample.is_approximate and sample.value != 0 and not connector.last_kwh:
            self.warning = "only a current with no phase or voltage: one phase at 230 V is assumed"
        return True

    def _process_interval(self, sample: OcppSample, time_s: float) -> None:
        """Periodic and clock-aligned intervals report the same energy. A session with both uses the periodic ones."""
        session = self.connector.find_session_at(time_s)
        is_import = sample.quantity == "interval_kwh"
        energy_kwh = sample.value
        if session and sample.context == CLOCK_ALIGNED:
            if session.has_periodic_intervals:
                return
            session.aligned_kwh += energy_kwh if is_import else 0
        elif session and sample.context == PERIODIC:
            session.has_periodic_intervals = True
            if is_import and session.aligned_kwh:
                energy_kwh = max(0, energy_kwh - session.aligned_kwh)
                session.aligned_kwh = 0
        kind = ReadingKind.INTERVAL_KWH if is_import else ReadingKind.EXPORT_INTERVAL_KWH
        self.emit_reading(kind, time_s, energy_kwh)


def _compute_max_energy_kwh(session: ChargingSession, time_s: float) -> float:
    """Return the most energy that `session` can have delivered by `time_s`."""
    return min(MAX_SESSION_KWH, 0.1 + FAST_CHARGER_KW * (time_s - session.start_s) / HOUR_S)


def _normalize_register_kwh(session: ChargingSession, start_kwh: float, sample: OcppSample, time_s: float) -> float:
    """Return the sample's value on the scale of `start_kwh`, even if it counts from 0 or has the wrong unit."""
    max_kwh = _compute_max_energy_kwh(session, time_s)
    if sample.context in session.zero_based_contexts:
        return start_kwh + sample.value
    factors = (1, 1000, 0.001) if start_kwh > 10 else (1,)  # near zero, every factor would match
    for factor in factors:
        if -0.01 <= sample.value * factor - start_kwh <= max_kwh:
            return sample.value * factor
    if 0 < sample.value <= min(max_kwh, start_kwh) and len(session.zero_based_contexts) < MAX_STORED_CONTEXTS:
        session.zero_based_contexts.append(sample.context)
        return start_kwh + sample.value
    return sample.value
