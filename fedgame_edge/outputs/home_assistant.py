"""Builds Home Assistant's MQTT discovery configs, and curves that fit its attribute size limit."""

import json
from typing import Any, NamedTuple

from fedgame_edge.model.forecast import UNKNOWN_DEPARTURES_MESSAGE, Flexibility, Forecast
from fedgame_edge.outputs import formats

# Home Assistant's recorder drops attributes above 16,384 bytes, and adds a few of its own.
MAX_CURVE_BYTES = 15_500
EXPIRE_AFTER_S = 900  # three missed forecasts
MAX_WARNINGS = 20  # as attributes, under the same limit
DAY_NAMES = ("today", "tomorrow")
RISK_NAMES = {
    "contract_limit": "the contract limit",
    "site_limit": "the site limit",
    "month_peak": "the month's peak",
    "power": "the named power",
}

SensorConfigs = dict[str, dict[str, Any]]  # by sensor id


class Sensor(NamedTuple):
    name: str
    template: str
    unit: str | None = None
    device_class: str | None = None
    attributes_template: str | None = None


_FIRST_VALUE_TEMPLATE = "{{ value_json.%s[0] if value_json.available else None }}"
_FLEXIBILITY_SENSORS = {
    "deferrable": Sensor(
        "Deferrable energy", _FIRST_VALUE_TEMPLATE % "deferrable_kwh", "kWh", "energy_storage", "{{ value }}"
    ),
    "deferrable_p10": Sensor(
        "Deferrable energy P10", _FIRST_VALUE_TEMPLATE % "deferrable_kwh_P10", "kWh", "energy_storage"
    ),
}


def format_curve(forecast: Forecast) -> str:
    """Return the intervals as JSON columns, with as many decimals as fit in `MAX_CURVE_BYTES`."""
    metadata = {
        "made_at": forecast.made_at.isoformat(),
        "stale": forecast.stale,
        "warnings": formats.list_warning_codes(forecast),
        "start": forecast.times[0].isoformat(),
        "interval_min": forecast.interval.total_seconds() / 60,
    }
    columns = {name: getattr(forecast, name) for name in ("p10_kw", "p50_kw", "p90_kw", "mean_kw")}
    return _format_columns(metadata, columns)


def format_flexibility_curve(flexibility: Flexibility | None) -> str:
    """Like `format_curve`. If `flexibility` is None, return only the reason."""
    if flexibility is None:
        return json.dumps({"available": False, "reason": UNKNOWN_DEPARTURES_MESSAGE})
    metadata = {
        "available": True,
        "made_at": flexibility.made_at.isoformat(),
        "stale": flexibility.stale,
        "start": flexibility.times[0].isoformat(),
        "interval_min": flexibility.interval.total_seconds() / 60,
    }
    columns = formats.get_flexibility_columns(flexibility)
    return _format_columns(metadata, {name: columns[name] for name in formats.FLEXIBILITY_COLUMNS[:4]})


def _format_columns(metadata: dict[str, Any], columns: dict[str, list[float]]) -> str:
    for decimals in (3, 2, 1, None):  # None gives whole numbers, with no ".0"
        rounded = {name: [round(kw, decimals) for kw in column] for name, column in columns.items()}
        text = json.dumps(metadata | rounded, separators=(",", ":"))
        if len(text) <= MAX_CURVE_BYTES:
            break
    return text


def build_discovery_configs(
    station_id: str, name: str, topic: str, risk_kinds: set[str], has_flexibility: bool
) -> SensorConfigs:
    """Return the config of each sensor. `risk_kinds` and `has_flexibility` select the optional sensors."""
    device_id = f"fedgame_{station_id}"
    common = {"device": {"identifiers": [device_id], "name": name}, **_build_availability(topic)}
    curve_config = {
        "name": "Load forecast",
        "unique_id": device_id,
        "device_class": "power",
        "unit_of_measurement": "kW",
        "state_topic": f"{topic}/curve",
        "value_template": "{{ value_json.mean_kw[0] }}",
        "json_attributes_topic": f"{topic}/curve",
    }
    configs: SensorConfigs = {device_id: common | curve_config}
    sensors = {"summary": _build_sensors(risk_kinds), "flexibility": _FLEXIBILITY_SENSORS if has_flexibility else {}}
    for subtopic, topic_sensors in sensors.items():
        for key, sensor in topic_sensors.items():
            unique_id = f"{device_id}_{key}"
            configs[unique_id] = common | _build_config(sensor, unique_id, f"{topic}/{subtopic}")
    return configs


def _build_availability(topic: str) -> dict[str, Any]:
    """Return the config keys that make a sensor unavailable unless its station is connected and its forecast recent.

    `expire_after` counts from a message's arrival, so a retained one resets it at each restart of Home Assistant. The
    last will covers that, except when the broker lost power with the station. The age of `made_at` covers that case.
    """
    is_recent = f"as_timestamp(now()) - as_timestamp(value_json.made_at) < {EXPIRE_AFTER_S}"
    return {
        "availability": [
            {"topic": f"{topic}/availability"},
            {"topic": f"{topic}/summary", "value_template": _wrap_template(f"'online' if {is_recent} else 'offline'")},
        ],
        "availability_mode": "all",
        "expire_after": EXPIRE_AFTER_S,
    }


def _build_sensors(risk_kinds: set[str]) -> dict[str, Sensor]:
    warnings_template = _wrap_template(f"dict(warnings=value_json.warnings[:{MAX_WARNINGS}]) | tojson")
    sensors = {
        "warnings": Sensor("Warnings", "{{ value_json.warnings | count }}", attributes_template=warnings_template)
    }
    for index, day_name in enumerate(DAY_NAMES):
        day = f"(value_json.days[{index}] | default(dict()))"
        day_template = _wrap_template(f"{day} | tojson")
        span = "left today" if day_name == "today" else day_name
        energy, peak = _build_value_template(day, "kwh_mean"), _build_value_template(day, "peak_P50")
        sensors[f"energy_{day_name}"] = Sensor(f"Energy {span}", energy, "kWh", "energy", day_template)
        sensors[f"peak_{day_name}"] = Sensor(f"Peak {span}", peak, "kW", "power", day_template)
        for kind in sorted(risk_kinds):
            risk = f"{day}.get('risks', dict()).get('{kind}', dict())"
            percent = _wrap_template(f"(100 * {risk}.chance) | round(1) if {risk} else None")
            verb = "reaching" if kind == "site_limit" else "passing"
            label, headroom = f"{RISK_NAMES[kind]} {day_name}", _build_value_template(risk, "headroom_kw")
            sensors[f"{kind}_chance_{day_name}"] = Sensor(f"Chance of {verb} {label}", percent, "%")
            sensors[f"{kind}_headroom_{day_name}"] = Sensor(f"Headroom below {label}", headroom, "kW", "power")
    return sensors


def _wrap_template(expression: str) -> str:
    return "{{ " + expression + " }}"


def _build_value_template(mapping: str, key: str) -> str:
    """A missing `key` gives None, which Home Assistant shows as unknown."""
    return _wrap_template(f"{mapping}.get('{key}')")


def _build_config(sensor: Sensor, unique_id: str, topic: str) -> dict[str, Any]:
    config = {
        "name": sensor.name,
        "unique_id": unique_id,
        "state_topic": topic,
        "value_template": sensor.template,
        "unit_of_measurement": sensor.unit,
        "device_class": sensor.device_class,
        "json_attributes_topic": topic if sensor.attributes_template else None,
        "json_attributes_template": sensor.attributes_template,
    }
    return {key: value for key, value in config.items() if value is not None}
