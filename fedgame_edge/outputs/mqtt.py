"""Publishes retained messages to the site's broker: the forecast, its curve and summary, flexibility, availability."""

import json
import logging
from collections.abc import Callable
from contextlib import closing
from functools import partial
from threading import Event

from fedgame_edge.model.forecast import Flexibility, Forecast, parse_power_kw
from fedgame_edge.outputs import formats, home_assistant
from fedgame_edge.outputs.home_assistant import SensorConfigs
from fedgame_edge.transport.mqtt_client import MqttClient, OutboundMessage
from fedgame_edge.transport.site_broker import SiteBroker
from fedgame_edge.transport.url import Url
from fedgame_edge.util.errors import InputError

log = logging.getLogger(__name__)

TIMEOUT_S = 30
POLL_INTERVAL_S = 1
_WILDCARDS = {"+", "#", "\0"}


class ForecastPublisher:
    def __init__(self, url: str) -> None:
        self.url = Url(url)
        if self.url.scheme not in ("mqtt", "mqtts") or _WILDCARDS & set(self.url.path):
            raise InputError("`publish` must be mqtt://HOST[:PORT][/TOPIC], with no wildcard in the topic")
        self._broker = SiteBroker(self.url)
        self._discovery_prefix = self.url.pop_option("discovery", "homeassistant")
        if _WILDCARDS & set(self._discovery_prefix):
            raise InputError(f"`discovery` must contain no wildcard, got {self._discovery_prefix!r}")
        above = self.url.pop_option("above", "")
        self._power_kw = parse_power_kw(above) if above else None
        self.url.reject_unknown_options()

    def publish_forecasts(
        self,
        station_id: str,
        name: str,
        get_forecast: Callable[[], Forecast | None],
        compute_flexibility: Callable[[float], Flexibility | None],
        stop: Event,
    ) -> None:
        """Publish each new result of `get_forecast` once. Raises LinkError if the connection is lost."""
        topic = self.url.path.strip("/") or f"fedgame-edge/{station_id}/forecast"
        availability_topic = f"{topic}/availability"
        will = OutboundMessage(availability_topic, b"offline", retain=True)
        build_configs = partial(home_assistant.build_discovery_configs, station_id, name, topic)
        with closing(self._broker.create_client(f"f{station_id}", TIMEOUT_S, stop.is_set, will)) as client:
            client.connect([])
            log.info("publishing forecasts on %s", topic)
            published = None
            # An earlier run may have left any sensor's config retained, so each one is published or cleared once.
            all_configs = build_configs(set(home_assistant.RISK_NAMES), True)
            published_configs: dict[str, str | None] = dict.fromkeys(all_configs)
            while not stop.is_set():
                forecast = get_forecast()
                if forecast is not None and forecast is not published:
                    flexibility = compute_flexibility(forecast.made_at.timestamp())
                    configs = build_configs(self._get_risk_kinds(forecast), flexibility is not None)
                    self._publish_configs(client, configs, published_configs)
                    curve = home_assistant.format_flexibility_curve(flexibility)
                    client.publish_message(f"{topic}/flexibility", curve.encode(), retain=True)
                    self._publish_forecast(client, topic, forecast)
                    if published is None:  # after the forecast, or an earlier run's retained one would look current
                        client.publish_message(availability_topic, b"online", retain=True)
                    published = forecast
                client.receive_message(POLL_INTERVAL_S)

    def _get_risk_kinds(self, forecast: Forecast) -> set[str]:
        """Return the risks that get sensors. `month_peak` always does, although it is unknown as a month starts."""
        powers_kw = {
            "contract_limit": forecast.contract_limit_kw,
            "site_limit": forecast.site_limit_kw,
            "power": self._power_kw,
        }
        return {"month_peak", *(kind for kind, power_kw in powers_kw.items() if power_kw is not None)}

    def _publish_configs(self, client: MqttClient, configs: SensorConfigs, published: dict[str, str | None]) -> None:
        """Publish each config that differs from `published`, and update it. An empty one removes a sensor."""
        if self._discovery_prefix == "none":
            return
        for sensor_id, published_config in published.items():
            config = json.dumps(configs[sensor_id]) if sensor_id in configs else ""
            if config != published_config:
                client.publish_message(
                    f"{self._discovery_prefix}/sensor/{sensor_id}/config", config.encode(), retain=True
                )
                published[sensor_id] = config

    def _publish_forecast(self, client: MqttClient, topic: str, forecast: Forecast) -> None:
        client.publish_message(topic, formats.format_json(forecast, self._power_kw).encode(), retain=True)
        client.publish_message(f"{topic}/curve", home_assistant.format_curve(forecast).encode(), retain=True)
        summary = formats.build_summary(forecast, self._power_kw)
        client.publish_message(f"{topic}/summary", json.dumps(summary).encode(), retain=True)
