"""Sources on the site's own MQTT broker: any topic, or the topics of evcc, openWB or EVerest."""

import itertools
import json
import math
import secrets
import threading
import time
from abc import abstractmethod
from collections import deque
from contextlib import closing, suppress
from typing import Any, NamedTuple

from paho.mqtt.client import topic_matches_sub

from fedgame_edge.ingest.sources.source import Source, create_reading
from fedgame_edge.ingest.tabular.headers import POWER_UNITS, UNITS
from fedgame_edge.ingest.tabular.timestamps import parse_time
from fedgame_edge.schema.checkpoints import MeterAliases
from fedgame_edge.storage.recorder import Recorder
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.meters.readings import PlugState, Reading, ReadingKind, create_limit_reading
from fedgame_edge.transport.mqtt_client import InboundMessage
from fedgame_edge.transport.site_broker import SiteBroker
from fedgame_edge.transport.url import Url
from fedgame_edge.util.errors import InputError

TIMEOUT_S = 30
MAX_METERS = 2000
_DEFAULT_PORTS = (None, 1883, 8883)

_EVCC_POWER_TOPIC = "loadpoints/+/chargePower"
_EVCC_CONNECTED_TOPIC = "loadpoints/+/connected"
_EVCC_HEATER_TOPIC = "loadpoints/+/chargerFeatureHeating"
_EVCC_STATUS_TOPIC = "status"  # its last will sets this to "offline"

_OPENWB_VALUES = {"imported": ("wh", 1), "exported": ("wh", -1), "power": ("w", 1)}  # unit and scale, by topic
_OPENWB_ERROR_STATE = 2  # a value of fault_state; 0 is no fault, and 1 is a warning

_EVEREST_OLD_TOPIC = "+/var/powermeter"
_EVEREST_NEW_TOPIC = "1/evse_manager_consumer/+/e2m/powermeter"
ALIAS_TOLERANCE_WH = 1  # the old API rounds its values
ALIAS_MISMATCH_WH = 500  # more than any car draws between two messages
ALIAS_TOLERANCE_S = 1
ALIAS_WINDOW_MESSAGES = 256
ALIAS_FAILOVER_S = 60


class MqttSource(Source):
    """Each match of a topic's wildcards is a meter. Nothing is recorded in an outage, so it never counts as idle."""

    remedy = "Check that the broker runs, and the URL's host, port, login and TLS options."
    inactivity_timeout_s = math.inf

    def __init__(self, url: Url, topics: list[str], field: str = "") -> None:
        super().__init__(url)
        self._broker = SiteBroker(url)
        self._topics = topics
        self._field = field
        self._meters: set[str] = set()
        self._states: dict[str, float] = {}  # the last of each meter, because most systems repeat it in every cycle
        if not all(map(_is_topic_filter, topics)):
            raise InputError(f"{url} needs a topic, as in mqtt://HOST/meters/+/power?unit=W")
        # The same broker with TLS, or with a login, has the same meters.
        scheme = url.scheme.replace("mqtts", "mqtt")
        port = "" if url.port in _DEFAULT_PORTS else f":{url.port}"
        identity = f"{scheme}://{url.get_host()}{port}/{topics[0]} {field}"
        self.tag = self.tag._replace(id=identity.strip(), label=f"{url} {field}".strip())

    @abstractmethod
    def handle_message(self, topic: str, meter: str, message: InboundMessage, recorder: Recorder) -> None:
        """Process a `message` that matches the filter `topic`. The caller reports the errors of an invalid payload."""

    def run(self, recorder: Recorder, stop: threading.Event) -> None:
        client_id = f"fedgame-{secrets.token_hex(6)}"
        with closing(self._broker.create_client(client_id, TIMEOUT_S, stop.is_set)) as client:
            client.connect(self._topics)
            recorder.report_problem(self.tag, None)
            received_at = time.monotonic()
            while not stop.is_set():
                if message := client.receive_message(1):
                    received_at = time.monotonic()
                    self._dispatch_message(message, recorder)
                elif time.monotonic() - received_at > self.inactivity_timeout_s:
                    problem = f"the broker is reachable, but nothing is published on {self._topics[-1]}"
                    recorder.report_problem(self.tag, problem, "Check that the system runs, and uses this topic.")

    def record_reading(self, reading: Reading, recorder: Recorder) -> None:
        if reading.meter not in self._meters and len(self._meters) >= MAX_METERS:
            raise ValueError(f"more than {MAX_METERS} topics match")
        self._meters.add(reading.meter)
        if reading.kind >= 0:
            recorder.record_reading(reading, self.tag, self._get_legacy_name(reading.meter))
        elif self._states.get(reading.meter) != reading.value:
            recorder.record_events([reading], self.tag, self._get_legacy_name(reading.meter))
            self._states[reading.meter] = reading.value

    def exclude_meter(self, meter: str, recorder: Recorder) -> None:
        """Retire a meter that is not part of the site's load."""
        recorder.retire_meter(self.tag, meter, self._get_legacy_name(meter))

    def _get_legacy_name(self, meter: str) -> str:
        """Return the meter's name in storage format 1."""
        return " ".join([str(self.url), self._field, *([meter] if meter else []), "meter"])

    def _dispatch_message(self, message: InboundMessage, recorder: Recorder) -> None:
        for topic in self._topics:
            if message.payload and topic_matches_sub(topic, message.topic):  # an empty one deletes a retained message
                try:
                    self.handle_message(topic, _join_wildcard_levels(topic, message.topic), message, recorder)
                except LookupError as error:
                    self.report_skipped_reading(recorder, f"{message.topic!r:.100} has no field {error}")
                except json.JSONDecodeError:
                    self.report_skipped_reading(recorder, f"{message.topic!r:.100} is neither a number nor JSON")
                except (ValueError, TypeError, RecursionError, OverflowError) as error:
                    self.report_skipped_reading(recorder, f"{message.topic!r:.100}: {error!s:.100}")


class PresetSource(MqttSource):
    """A system that publishes every few seconds, even when idle. The URL's path replaces its first topic level."""

    inactivity_timeout_s = 600

    def __init__(self, url: Url, default_root: str, relative_topics: list[str]) -> None:
        root = url.path.strip("/") or default_root
        super().__init__(url, [f"{root}/{topic}" for topic in relative_topics])


class TopicSource(MqttSource):
    def __init__(self, url: Url, timezone: str) -> None:
        self._is_limit = url.pop_option("role", "meter", choices=("meter", "limit")) == "limit"
        self._unit = url.pop_option("unit", choices=tuple(POWER_UNITS if self._is_limit else UNITS))
        self._scale = url.pop_number_option("scale", -1e9, 1e9, 1)
        self._time_field = url.pop_option("time", "")
        super().__init__(url, [url.path[1:]], url.pop_option("field", ""))
        self.tag = self.tag._replace(options=f"unit={self._unit} scale={self._scale:g}")
        if self._is_limit:
            self.tag = self.tag._replace(id=f"{self.tag.id} limit", label=f"{self.tag.label} limit")

    def handle_message(self, topic: str, meter: str, message: InboundMessage, recorder: Recorder) -> None:
        payload = json.loads(message.payload)
        if self._is_limit:  # a retained limit still applies
            limit = _get_field(payload, self._field)
            limit_kw = None if limit is None else float(limit) * UNITS[self._unit] * self._scale
            self.record_reading(create_limit_reading(meter, time.time(), limit_kw), recorder)
            return
        value = float(_get_field(payload, self._field))
        reading = create_reading(meter, self._unit, time.time(), value, self._scale)
        if timed := _apply_payload_time(reading, payload, self._time_field, message.retained):
            self.record_reading(timed, recorder)


def _get_field(payload: Any, path: str) -> Any:
    """Return the value at a `path` such as `phases.0.power`."""
    for key in filter(None, path.split(".")):
        payload = payload[int(key)] if isinstance(payload, list) else payload[key]
    return payload


def _apply_payload_time(reading: Reading, payload: Any, time_path: str, retained: bool) -> Reading | None:
    """Use the payload's timestamp, if it has a UTC offset. Return None for a retained message of unknown age."""
    received_s = reading.time_s
    with suppress(ValueError, LookupError):
        stated_s, is_utc, _ = parse_time(str(_get_field(payload, time_path)) if time_path else "", "ymd")
        if is_utc and abs(stated_s - received_s) < DAY_S:
            if retained:  # it may be old, so its receive time cannot be compared with the meter's clock
                return reading._replace(time_s=stated_s) if stated_s <= received_s else None
            return reading._replace(time_s=stated_s, received_s=received_s)
    return None if retained else reading


def _join_wildcard_levels(topic_filter: str, topic: str) -> str:
    pairs = itertools.zip_longest(topic.split("/"), topic_filter.split("/")[: topic.count("/") + 1], fillvalue="#")
    return " ".join(level for level, pattern in pairs if pattern in ("+", "#"))


def _is_topic_filter(topic: str) -> bool:
    levels = topic.split("/")
    mixes_wildcard_and_text = any(len(level) > 1 and {"+", "#"} & set(level) for level in levels)
    return bool(topic) and "\0" not in topic and "#" not in levels[:-1] and not mixes_wildcard_and_text


class EvccSource(PresetSource):
    """evcc's loadpoints. evcc publishes their power in every cycle, and retains all its messages."""

    def __init__(self, url: Url, timezone: str) -> None:
        super().__init__(
            url, "evcc", [_EVCC_HEATER_TOPIC, _EVCC_STATUS_TOPIC, _EVCC_CONNECTED_TOPIC, _EVCC_POWER_TOPIC]
        )
        self._heaters: set[str] = set()

    def handle_message(self, topic: str, meter: str, message: InboundMessage, recorder: Recorder) -> None:
        text = message.payload.decode().strip()
        if topic.endswith(_EVCC_STATUS_TOPIC):
            problem = "evcc is offline" if text == "offline" else None
            recorder.report_problem(self.tag, problem, "Start evcc, or restore its connection to the broker.")
        elif topic.endswith(_EVCC_HEATER_TOPIC):
            if text != "true":
                self._heaters.discard(meter)
            elif meter not in self._heaters:
                self._heaters.add(meter)
                self.exclude_meter(meter, recorder)
        elif meter not in self._heaters and topic.endswith(_EVCC_CONNECTED_TOPIC):
            state = PlugState.CONNECTED if json.loads(text) else PlugState.UNPLUGGED
            self.record_reading(Reading(meter, ReadingKind.PLUG_STATE, time.time(), state), recorder)
        elif meter not in self._heaters and not message.retained:
            self.record_reading(create_reading(meter, "w", time.time(), float(text)), recorder)


class OpenwbSource(PresetSource):
    """openWB 2's charge points. openWB publishes their power and registers in every cycle, as retained JSON numbers."""

    def __init__(self, url: Url, timezone: str) -> None:
        super().__init__(url, "openWB", [f"chargepoint/+/get/{leaf}" for leaf in ("fault_state", *_OPENWB_VALUES)])
        self._fault_states: dict[str, object] = {}

    def handle_message(self, topic: str, meter: str, message: InboundMessage, recorder: Recorder) -> None:
        leaf = topic.rpartition("/")[2]
        value = json.loads(message.payload)
        if leaf == "fault_state":
            self._fault_states[meter] = value
        elif self._fault_states.get(meter) == _OPENWB_ERROR_STATE:  # the values are then not measured
            self.report_skipped_reading(recorder, f"openWB reports an error on charge point {meter}")
        elif value is not None and not message.retained and (value or leaf != "exported"):  # skip an export of 0
            unit, scale = _OPENWB_VALUES[leaf]
            self.record_reading(create_reading(meter, unit, time.time(), float(value), scale), recorder)


class _MeterSample(NamedTuple):
    meter: str
    topic: str
    time_s: float
    import_wh: float
    serial: object


class EverestSource(PresetSource):
    """EVerest's EVSEs, from the energy registers in their `powermeter` messages.

    One EVSE may publish on both the old and the new API, under unrelated module names. Two topics with the same
    register at the same time are aliases of one meter, which keeps the name that was received first.
    """

    def __init__(self, url: Url, timezone: str) -> None:
        super().__init__(url, "everest_api", [_EVEREST_OLD_TOPIC, _EVEREST_NEW_TOPIC])
        self._recent: deque[_MeterSample] = deque(maxlen=ALIAS_WINDOW_MESSAGES)

    def handle_message(self, topic: str, meter: str, message: InboundMessage, recorder: Recorder) -> None:
        payload = json.loads(message.payload)
        import_wh = float(_get_field(payload, "energy_Wh_import.total"))
        reading = create_reading(meter, "wh", time.time(), import_wh)
        if not (timed := _apply_payload_time(reading, payload, "timestamp", message.retained)):
            return
        sample = _MeterSample(meter, topic, timed.time_s, import_wh, payload.get("meter_id"))
        with recorder.lock:
            name = self._resolve_meter(sample, recorder)
        self._recent.append(sample)
        if name is None:
            return
        self.record_reading(timed._replace(meter=name), recorder)
        export_wh = float(_get_field(payload, "energy_Wh_export.total")) if payload.get("energy_Wh_export") else 0
        if export_wh:  # most meters never export, and a register of 0 is not stored
            exported = create_reading(name, "wh", timed.time_s, export_wh, scale=-1)
            self.record_reading(exported._replace(received_s=timed.received_s), recorder)

    def _resolve_meter(self, sample: _MeterSample, recorder: Recorder) -> str | None:
        """Return the canonical name of the sample's meter, or None if the sample is an active meter's duplicate."""
        aliases = recorder.get_checkpoint(f"twins {self.tag.id}", MeterAliases).canonical_names
        for other in self._recent:
            is_comparable = other.topic != sample.topic and abs(other.time_s - sample.time_s) <= ALIAS_TOLERANCE_S
            if is_comparable and other.meter != sample.meter and _update_aliases(aliases, other, sample):
                self.exclude_meter(sample.meter, recorder)
        if (canonical := aliases.get(sample.meter)) is None:
            return sample.meter
        times_s = (other.time_s for other in self._recent if other.meter == canonical)
        return None if any(abs(sample.time_s - time_s) < ALIAS_FAILOVER_S for time_s in times_s) else canonical


def _update_aliases(aliases: dict[str, str], earlier: _MeterSample, later: _MeterSample) -> bool:
    """Compare simultaneous samples of two meters. Return whether `later.meter` has become an alias."""
    difference_wh = abs(earlier.import_wh - later.import_wh)
    if difference_wh > ALIAS_MISMATCH_WH:  # the match was a coincidence, or EVerest was reconfigured
        for alias, canonical in ((earlier.meter, later.meter), (later.meter, earlier.meter)):
            if aliases.get(alias) == canonical:
                del aliases[alias]
    has_other_serial = None not in (earlier.serial, later.serial) and earlier.serial != later.serial
    is_paired = bool({earlier.meter, later.meter} & {*aliases, *aliases.values()})
    is_match = difference_wh <= ALIAS_TOLERANCE_WH < later.import_wh  # all registers at 0 would match
    if is_new_alias := is_match and not has_other_serial and not is_paired:
        aliases[later.meter] = earlier.meter
    return is_new_alias
