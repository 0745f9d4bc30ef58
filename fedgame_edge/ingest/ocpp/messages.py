"""Parses OCPP 1.6J, 2.0.1 and 2.1 frames into events, with only what a load forecast needs: no card or driver id.

Each quantity and context of a `meterValue` gives one sample: the total, or else the sum of the phases, from the
location nearest to the outlet. The meters of the car (`EV`) and of the building (`Upstream`) are ignored.
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from fedgame_edge.schema.checkpoints import ConnectorState, OcppEvent, OcppSample, Quantity
from fedgame_edge.timeseries.meters.charging_profiles import PROFILE_ACTIONS, PROFILE_FIELDS
from fedgame_edge.timeseries.meters.readings import ChargeState
from fedgame_edge.util.errors import InputError

CALL, RESULT = 2, 3  # the message types of OCPP-J
BEGIN = "transaction.begin"
END = "transaction.end"
PERIODIC = "sample.periodic"
CLOCK_ALIGNED = "sample.clock"
NOMINAL_V = 230
_QUANTITIES: dict[str, Quantity] = {
    "energy.active.import.register": "register_kwh",
    "energy.active.export.register": "export_register_kwh",
    "energy.active.import.interval": "interval_kwh",
    "energy.active.export.interval": "export_interval_kwh",
    "power.active.import": "power_kw",
    "power.active.export": "export_power_kw",
    "current.import": "current_a",
    "current.export": "export_current_a",
    "voltage": "voltage_v",
    "power.offered": "offered_kw",
    "current.offered": "offered_a",
}
_POWER_OF_CURRENT: dict[Quantity, Quantity] = {"current_a": "power_kw", "export_current_a": "export_power_kw"}
_LOCATIONS = ("outlet", "cable", "body", "inlet")  # in order of preference
_TOTAL = ""  # the phase key of a value that has no phase
_LINE_TO_LINE_PHASES = ("L1-L2", "L2-L3", "L3-L1")
_ACTIONS = ("StartTransaction", "StopTransaction", "MeterValues", "TransactionEvent", "StatusNotification")
_ALLOWED_FIELDS = {
    *("connectorId", "evseId", "evse", "id", "transactionId", "transactionInfo", "eventType", "timestamp", "interval"),
    *("meterStart", "meterStop", "meterValue", "transactionData", "sampledValue"),
    *("status", "connectorStatus", "chargingState"),
    *("value", "measurand", "context", "phase", "location", "unit", "unitOfMeasure", "multiplier"),
}
_STATES: dict[str, ConnectorState] = {
    **dict.fromkeys(("Available", "Unavailable", "Reserved"), "free"),
    **dict.fromkeys(("Preparing", "SuspendedEV", "SuspendedEVSE", "Finishing", "Faulted"), "paused"),
    **dict.fromkeys(("EVConnected", "Idle"), "paused"),
    **dict.fromkeys(("Charging", "Discharging"), "charging"),
}
_CHARGE_STATES = {"SuspendedEV": ChargeState.SUSPENDED_BY_CAR, "SuspendedEVSE": ChargeState.SUSPENDED_BY_CHARGER}
_AVAILABILITY = ["Connector", "AvailabilityState"]

ByPhase = dict[str, float]
TimeParser = Callable[[Any], float | None]


def _parse_samples(meter_value: dict[str, Any], time_s: float | None) -> list[OcppSample]:
    groups = _group_sampled_values(meter_value)
    locations = {key: min(by_location, key=_LOCATIONS.index) for key, by_location in groups.items()}
    values = {key: groups[key][location] for key, location in locations.items()}
    context_counts = Counter(quantity for quantity, _ in groups)
    samples = []
    for (quantity, context), phases in values.items():
        create_sample = partial(OcppSample, time_s, context=context, at_inlet=locations[quantity, context] == "inlet")
        if power := _POWER_OF_CURRENT.get(quantity):
            volts = values.get(("voltage_v", context), {})
            power_kw, is_approximate = _compute_power_kw(phases, volts), list(phases) == [_TOTAL] and not volts
            samples.append(create_sample(power, power_kw, from_current=True, is_approximate=is_approximate))
        elif quantity != "voltage_v":
            total = phases.get(_TOTAL, max(phases.values()) if quantity == "offered_a" else sum(phases.values()))
            samples.append(create_sample(quantity, total, is_only_context=context_counts[quantity] == 1))
    return [sample for sample in samples if math.isfinite(sample.value)]


def _to_list(value: Any) -> list[Any]:
    """Some chargers send a single object instead of an array."""
    return [value] if isinstance(value, dict) else list(value or [])


def _parse_number(value: Any) -> float | None:
    try:
        result = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return None
    return result if math.isfinite(result) else None


def _group_sampled_values(meter_value: dict[str, Any]) -> dict[tuple[Quantity, str], dict[str, ByPhase]]:
    groups: dict[tuple[Quantity, str], dict[str, ByPhase]] = {}
    for entry in _to_list(meter_value.get("sampledValue")):
        quantity = _QUANTITIES.get(str(entry.get("measurand") or "Energy.Active.Import.Register").lower())
        location = str(entry.get("location") or "Outlet").lower()
        phase = str(entry.get("phase") or _TOTAL).upper()
        value = _parse_number(entry.get("value"))
        if quantity is None or value is None or location not in _LOCATIONS or phase == "N":
            continue
        if quantity == "voltage_v" and phase in _LINE_TO_LINE_PHASES:
            value /= math.sqrt(3)
        context = str(entry.get("context") or PERIODIC).lower()[:32]
        phases = groups.setdefault((quantity, context), {}).setdefault(location, {})
        phases[phase[:2]] = value * _get_unit_factor(entry, quantity)
    return groups


def _get_unit_factor(entry: dict[str, Any], quantity: Quantity) -> float:
    """Return the factor that converts the value to kW, kWh, A or V. OCPP's default units are W and Wh."""
    unit_of_measure = entry.get("unitOfMeasure") or entry
    scale = math.pow(10, _parse_number(unit_of_measure.get("multiplier")) or 0)
    is_kilo = str(unit_of_measure.get("unit")).lower().startswith("k")
    return scale / 1000 if quantity.endswith(("_kw", "_kwh")) and not is_kilo else scale


def _compute_power_kw(amperes: ByPhase, volts: ByPhase) -> float:
    """Assume a power factor of 1. A current with no phase is direct or single-phase current."""
    default_v = max(volts.values(), default=0) or NOMINAL_V
    by_phase = {phase: current_a for phase, current_a in amperes.items() if phase != _TOTAL} or amperes
    return sum(current_a * (volts.get(phase) or default_v) for phase, current_a in by_phase.items()) / 1000


def is_profile_call(frame: Any) -> bool:
    """Return whether `frame` is one of the back office's calls that limit charging."""
    return isinstance(frame, list | tuple) and len(frame) == 4 and frame[0] == CALL and frame[2] in PROFILE_ACTIONS


def filter_frame(frame: list[Any]) -> list[Any]:
    """Keep only the fields that `parse_frame` reads. Signed meter data is removed too: it may hold a card id."""
    if frame[0] != CALL:
        return [RESULT, frame[1], {key: frame[2][key] for key in ("transactionId", "interval") if key in frame[2]}]
    _, message_id, action, payload = frame
    if action in PROFILE_ACTIONS:
        return [CALL, message_id, action, _filter_fields(payload, PROFILE_FIELDS)]
    if action == "NotifyEvent":
        return [CALL, message_id, action, {"eventData": _get_availability_reports(payload)}]
    return [CALL, message_id, action, _filter_fields(payload) if action in _ACTIONS else {}]


def parse_frame(frame: Any, parse_time: TimeParser) -> list[OcppEvent]:
    """Return at least one event. `parse_time` converts a timestamp to Unix time on the charger's clock."""
    try:
        if not isinstance(frame, list | tuple):
            raise TypeError
        message_id = _parse_text_id(frame[1]) or ""
        if frame[0] != CALL:
            result = frame[2] if frame[0] == RESULT else {}
            transaction = _parse_text_id(result.get("transactionId"))
            heartbeat_s = _parse_number(result.get("interval"))
            return [OcppEvent(message_id, "", transaction=transaction, heartbeat_s=heartbeat_s)]
        _, _, action, payload = frame
        if action == "NotifyEvent":
            reports = _get_availability_reports(payload)
            for report in reports:
                report.update(evse=report["component"].get("evse"), status=report.get("actualValue"))
            events = [_parse_call(message_id, "StatusNotification", each, parse_time) for each in reports]
            return events or [OcppEvent(message_id, action)]
        return [_parse_call(message_id, str(action)[:64], payload if action in _ACTIONS else {}, parse_time)]
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError("the message is not a valid OCPP-J frame") from error


def _parse_call(message_id: str, action: str, payload: dict[str, Any], parse_time: TimeParser) -> OcppEvent:
    time_s = parse_time(payload.get("timestamp"))
    transaction = payload.get("transactionInfo") or payload
    status = payload.get("status") or payload.get("connectorStatus") or transaction.get("chargingState")
    return OcppEvent(
        message_id,
        action,
        *_parse_connector_and_plug(payload),
        _parse_text_id(transaction.get("transactionId")),
        time_s,
        starts_session=action == "StartTransaction" or payload.get("eventType") == "Started",
        ends_session=action == "StopTransaction" or payload.get("eventType") == "Ended",
        state=_STATES.get(str(status), ""),
        samples=_parse_meter_values(payload, time_s, parse_time),
        charge_state=int(_CHARGE_STATES.get(str(status), ChargeState.OTHER)),
    )


def _parse_connector_and_plug(payload: dict[str, Any]) -> tuple[int | None, int | None]:
    """OCPP 2 calls a connector an EVSE, and one of its plugs a connector."""
    if evse := payload.get("evse"):
        return _parse_integer_id(evse.get("id")), _parse_integer_id(evse.get("connectorId"))
    connector_id = _parse_integer_id(payload.get("connectorId"))
    return (_parse_integer_id(payload["evseId"]), connector_id) if "evseId" in payload else (connector_id, None)


def _parse_meter_values(payload: dict[str, Any], time_s: float | None, parse_time: TimeParser) -> list[OcppSample]:
    samples = []
    for meter_value in _to_list(payload.get("meterValue") or payload.get("transactionData")):
        sample_time_s = parse_time(meter_value.get("timestamp"))
        samples += _parse_samples(meter_value, time_s if sample_time_s is None else sample_time_s)
    for key, context in (("meterStart", BEGIN), ("meterStop", END)):
        if (register_wh := _parse_number(payload.get(key))) is not None:
            samples.append(OcppSample(time_s, "register_kwh", register_wh / 1000, context))
    return samples


def _get_availability_reports(payload: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the plug statuses of an OCPP 2.1 NotifyEvent. Other reports may hold any data, and are dropped."""
    return [
        _filter_fields(report, _ALLOWED_FIELDS | {"component", "variable", "name", "actualValue"})
        for report in _to_list(payload.get("eventData"))
        if [(report.get(key) or {}).get("name") for key in ("component", "variable")] == _AVAILABILITY
    ]


def _filter_fields(value: Any, keys: set[str] = _ALLOWED_FIELDS, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _filter_fields(item, keys, name) for name, item in value.items() if name in keys}
    if isinstance(value, list):
        return [_filter_fields(item, keys) for item in value]
    return None if key == "value" and _parse_number(value) is None else value


def _parse_integer_id(value: Any) -> int | None:
    result = _parse_number(value)
    if result is not None and abs(result) > 2**31:
        raise ValueError("an id must be at most 2**31")
    return None if result is None else int(result)


def _parse_text_id(value: Any) -> str | None:
    """Truncate `value`, and replace the lone surrogates that JSON allows and storage rejects."""
    return None if value is None else str(value)[:64].encode(errors="replace").decode()
