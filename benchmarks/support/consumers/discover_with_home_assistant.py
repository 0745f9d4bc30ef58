"""Runs in Home Assistant's own environment: discover_with_home_assistant.py DIRECTORY PORT SENSOR_COUNT

The MQTT integration subscribes to the broker on PORT until it has SENSOR_COUNT sensors. They are written to
DIRECTORY/sensors.json, each with the attributes that the recorder would store.
"""

import asyncio
import json
import logging
import sys
from pathlib import Path

import loopback_only  # noqa: F401
from homeassistant import bootstrap, config_entries, core, loader
from homeassistant.components.recorder.db_schema import StateAttributes
from homeassistant.helpers import device_registry, entity_registry
from homeassistant.setup import async_setup_component

directory, port, expected_count = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
DISCOVERY_TIMEOUT_S = 60
RETAINED_MESSAGES_S = 10  # for the sensors to subscribe, and to receive their state and availability


async def start_home_assistant():
    (directory / "configuration.yaml").write_text("")
    hass = core.HomeAssistant(str(directory))
    hass.config.skip_pip = True
    loader.async_setup(hass)
    hass.config_entries = config_entries.ConfigEntries(hass, {})
    await bootstrap.async_load_base_functionality(hass)
    # Discovery needs no web server, which would listen on every address.
    hass.config.components.add("http")
    hass.config.components.add("file_upload")
    await async_setup_component(hass, "homeassistant", {})
    await hass.async_start()
    entry = config_entries.ConfigEntry(
        domain="mqtt",
        title="site",
        data={"broker": "127.0.0.1", "port": port, "protocol": "5"},
        options={},
        source="user",
        version=2,
        minor_version=1,
        unique_id=None,
        discovery_keys={},
        subentries_data=None,
    )
    await hass.config_entries.async_add(entry)
    if entry.state is not config_entries.ConfigEntryState.LOADED:
        await hass.async_stop()
        raise RuntimeError("the MQTT integration did not start")
    return hass


def describe_sensor(hass, state):
    entity = entity_registry.async_get(hass).async_get(state.entity_id)
    event = core.Event("state_changed", {"new_state": state})
    stored = StateAttributes.shared_attrs_bytes_from_event(event, None)
    return {
        "unique_id": entity.unique_id,
        "device": device_registry.async_get(hass).async_get(entity.device_id).name,
        "state": state.state,
        "stored": json.loads(stored),
        "stored_bytes": len(stored),
    }


async def main():
    hass = await start_home_assistant()
    for _ in range(DISCOVERY_TIMEOUT_S):
        await asyncio.sleep(1)
        if len(hass.states.async_all("sensor")) >= expected_count:
            break
    await asyncio.sleep(RETAINED_MESSAGES_S)
    states = hass.states.async_all("sensor")
    (directory / "sensors.json").write_text(
        json.dumps({state.entity_id: describe_sensor(hass, state) for state in states})
    )
    await hass.async_stop()


logging.basicConfig(level=logging.WARNING)
asyncio.run(main())
