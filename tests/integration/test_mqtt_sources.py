"""MQTT sources against a real Mosquitto, and the validation of source URLs."""

import json
import threading
import time
from contextlib import contextmanager

import pytest

from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_coordinator.util import subprocesses
from fedgame_edge import InputError, LinkError
from fedgame_edge.ingest.sources import mqtt
from fedgame_edge.ingest.sources.source import create_source, to_absolute_url
from fedgame_edge.timeseries.meters.readings import NO_LIMIT, PlugState, ReadingKind
from tests.support.fake_recorder import run_source
from tests.support.live_fleet import run_plain_mosquitto, wait_until

POWER, REGISTER, EXPORT = ReadingKind.POWER_KW, ReadingKind.REGISTER_KWH, ReadingKind.EXPORT_REGISTER_KWH


@pytest.fixture(scope="module")
def site_broker(mosquitto, tmp_path_factory):
    with run_plain_mosquitto(tmp_path_factory.mktemp("site")) as broker:
        yield broker


@contextmanager
def subscribe_source(url, port, checkpoints=None):
    with run_source(url.replace("BROKER", f"127.0.0.1:{port}"), checkpoints) as recorder:
        wait_until(lambda: recorder.problems)  # the source reports None once it has subscribed
        yield recorder


@pytest.mark.parametrize(
    ("url", "topic", "payload", "expected", "legacy_name"),
    [
        (
            "everest://BROKER",
            "everest_api/evse_1/var/powermeter",
            {"timestamp": 5, "energy_Wh_import": {"total": 1500}},
            ("evse_1", REGISTER, 1.5),
            "everest://BROKER  evse_1 meter",
        ),
        (
            "everest://BROKER/new",
            "new/1/evse_manager_consumer/a/e2m/powermeter",
            {"energy_Wh_import": {"total": 9}},
            ("a", REGISTER, 0.009),
            "everest://BROKER/new  a meter",
        ),
        (
            "evcc://BROKER/garage",
            "garage/loadpoints/2/chargePower",
            -7400.0,
            ("2", POWER, -7.4),
            "evcc://BROKER/garage  2 meter",
        ),
        (
            "openwb://BROKER",
            "openWB/chargepoint/3/get/imported",
            12_000,
            ("3", REGISTER, 12),
            "openwb://BROKER  3 meter",
        ),
        ("openwb://BROKER/b", "b/chargepoint/3/get/exported", 500, ("3", EXPORT, 0.5), "openwb://BROKER/b  3 meter"),
        (
            "mqtt://user:a/b@BROKER/meters/+/now?field=phases.0.p&unit=kW",
            "meters/a/now",
            {"phases": [{"p": "3.5"}]},
            ("a", POWER, 3.5),
            "mqtt://BROKER/meters/+/now phases.0.p a meter",
        ),
        ("mqtt://BROKER/solar?unit=Wh&scale=-1", "solar", 2000, ("", EXPORT, 2), "mqtt://BROKER/solar  meter"),
    ],
)
def test_fresh_value_is_recorded_and_invalid_payload_is_reported(
    site_broker, url, topic, payload, expected, legacy_name
):
    port, publish = site_broker
    publish(topic, json.dumps(payload), retain=True)  # of unknown age
    with subscribe_source(url, port) as recorder:
        publish("openWB/chargepoint/get/power", "5")  # the sum of all charge points
        publish(topic, "{")
        wait_until(lambda: "being skipped" in str(recorder.problems[-1]))
        assert recorder.list_values() == []
        assert ("to float" if url.startswith("evcc") else "neither a number nor JSON") in recorder.problems[-1]
        publish(topic, json.dumps(payload))
        assert wait_until(recorder.list_values) == [expected]
    assert recorder.legacy_names == {legacy_name.replace("BROKER", f"127.0.0.1:{port}")}


def test_evcc_excludes_heaters_and_records_nothing_in_an_outage(site_broker, monkeypatch):
    port, publish = site_broker
    publish("evcc/loadpoints/1/chargerFeatureHeating", "false", retain=True)
    publish("evcc/loadpoints/2/chargerFeatureHeating", "true", retain=True)
    with subscribe_source("evcc://BROKER", port) as recorder:
        publish("evcc/loadpoints/2/chargerFeatureHeating", "")  # evcc erases its topics when it restarts
        publish("evcc/loadpoints/2/chargePower", "3000")
        publish("evcc/loadpoints/1/chargePower", "0")
        publish("evcc/status", "offline")
        wait_until(lambda: recorder.problems[-1] == "evcc is offline")
        monkeypatch.setattr(mqtt.PresetSource, "inactivity_timeout_s", 0)
        wait_until(lambda: "nothing is published on evcc/loadpoints/+/chargePower" in recorder.problems[-1])
    assert recorder.list_values() == [("1", POWER, 0)] and recorder.retired == ["2"]


def test_evcc_reports_each_change_of_a_plug(site_broker):
    port, publish = site_broker
    with subscribe_source("evcc://BROKER/plugs", port) as recorder:
        publish("plugs/loadpoints/2/chargerFeatureHeating", "true")
        for loadpoint, text in [(2, "true"), (1, "true"), (1, "true"), (1, "false")]:
            publish(f"plugs/loadpoints/{loadpoint}/connected", text)
        wait_until(lambda: len(recorder.events) == 2)
    expected = [("1", PlugState.CONNECTED), ("1", PlugState.UNPLUGGED)]
    assert [(event.meter, event.value) for event in recorder.events] == expected


def test_limit_topic_gives_limits_and_no_load(site_broker):
    port, publish = site_broker
    publish("manager/limit", "80000", retain=True)
    with subscribe_source("mqtt://BROKER/manager/limit?role=limit&unit=W", port) as recorder:
        for text in ("80000", "-1", "0", "null"):
            publish("manager/limit", text)
        wait_until(lambda: len(recorder.events) == 3)
    assert [event.value for event in recorder.events] == [80, 0, NO_LIMIT]
    assert recorder.readings == [] and "at least 0" in recorder.problems[-1]


def test_openwb_charge_point_in_error_is_not_read(site_broker):
    port, publish = site_broker
    with subscribe_source("openwb://BROKER/c", port) as recorder:
        for leaf, text in [("fault_state", "2"), ("power", "0"), ("fault_state", "1"), ("power", "11000")]:
            publish(f"c/chargepoint/4/get/{leaf}", text)
        assert wait_until(recorder.list_values) == [("4", POWER, 11)]
    assert "error on charge point 4" in recorder.problems[-1]


def test_everest_counts_an_evse_on_both_topics_once_and_keeps_its_name(site_broker):
    port, publish = site_broker
    old_topic, new_topic = "e/evse_1/var/powermeter", "e/1/evse_manager_consumer/api/e2m/powermeter"
    other_topic = "e/1/evse_manager_consumer/api_2/e2m/powermeter"
    start_s, checkpoints = int(time.time()) - 200, {}

    def publish_registers(second, *topics_and_wh):
        for topic, wh in topics_and_wh:
            publish(topic, json.dumps({"timestamp": start_s + second, "energy_Wh_import": {"total": wh}}))

    with subscribe_source("everest://BROKER/e", port, checkpoints) as recorder:
        publish_registers(0, (old_topic, 1000), (new_topic, 1000.4), (other_topic, 7000))
        publish_registers(5, (new_topic, 2000), (old_topic, 2000), (other_topic, 8000))
        wait_until(lambda: len(recorder.list_values()) >= 4)
    assert [(meter, kwh) for meter, _, kwh in recorder.list_values()] == [
        ("evse_1", 1),
        ("api_2", 7),
        ("evse_1", 2),
        ("api_2", 8),
    ]
    with subscribe_source(
        "everest://BROKER/e", port, checkpoints
    ) as recorder:  # after a restart, and without the older API
        publish_registers(100, (new_topic, 3000))
        assert wait_until(recorder.list_values) == [("evse_1", REGISTER, 3)]


def test_preset_over_tls_trusts_only_the_configured_ca(mosquitto, site_certificate, tmp_path):
    port, log = find_free_ports(1)[0], tmp_path / "broker.log"
    files = "".join(f"{name} {site_certificate}\n" for name in ("cafile", "certfile", "keyfile"))
    (tmp_path / "tls.conf").write_text(
        f"listener {port} 127.0.0.1\nallow_anonymous true\nuser {tmp_path.owner()}\nrequire_certificate true\n{files}"
    )
    with log.open("wb") as output:
        process = subprocesses.spawn_process([mosquitto, "-c", str(tmp_path / "tls.conf")], output)
    try:
        wait_until(lambda: "running" in log.read_text())
        with subscribe_source(
            f"evcc://localhost:{port}?ca={site_certificate}&cert={site_certificate}", port
        ) as recorder:
            assert recorder.problems == [None]
        for options, reason in [("tls=yes", "not trusted"), (f"ca={tmp_path}/none.pem", "cannot load the authority")]:
            with pytest.raises(LinkError, match=reason):
                create_source(f"evcc://localhost:{port}?{options}", "").run(None, threading.Event())
    finally:
        subprocesses.stop_processes(process)


@pytest.mark.parametrize(
    ("url", "changed", "is_same_meter"),
    [
        ("evcc://box", "evcc://user:word@box:8883?tls=yes&limit=22", True),
        ("mqtt://box/a?unit=W", "mqtts://box/a?unit=kW&time=t", True),
        ("mqtt://box/a?unit=W&field=x", "mqtt://box/a?unit=W&field=y", False),
        ("evcc://box", "evcc://box:1884", False),
        ("modbus://box?register=52&type=int16&unit=W", "modbus://box:502?register=0x34&type=int32&unit=kW", True),
        ("modbus:///dev/ttyUSB0?model=em24", "modbus:///dev/ttyUSB0?model=sdm630&baud=19200", True),
        ("modbus://box?model=em24", "modbus://box?model=em24&device=2", False),
    ],
)
def test_identity_survives_a_changed_option(url, changed, is_same_meter):
    assert (create_source(url, "").tag.id == create_source(changed, "").tag.id) == is_same_meter


def test_relative_file_is_stored_as_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert to_absolute_url("file:./meter.csv?unit=W") == f"file:{tmp_path}/meter.csv?unit=W"
    assert to_absolute_url("file:/a/meter.csv") == "file:/a/meter.csv"


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("gopher://x", "must start with one of"),
        ("mqtt://user:hunter2@localhost/a", r"needs \?unit="),
        ("mqtt://user:hunter2@localhost/a+b?unit=W", "needs a topic"),
        ("mqtt://user:12/hunter2@localhost/a?unit=W", "%2F"),
        ("mqtt://localhost/a/#", "%23"),
        ("evcc://user:hunter2@localhost?colour=red", "no option 'colour'"),
        ("evcc://localhost?ca=ca.pem", "absolute path"),
        ("modbus://localhost?register=x&type=int16&unit=W", "register .* 0 to 65535"),
        ("modbus://localhost", "one of sdm630"),
        ("modbus://localhost?model=em24&baud=9600", "no option 'baud'"),
        ("modbus:ttyUSB0?model=em24", "a host or a serial port"),
    ],
)
def test_invalid_url_error_names_the_cause_and_omits_the_password(url, reason):
    with pytest.raises(InputError, match=reason) as error:
        create_source(url, "")
    assert "hunter2" not in str(error.value)
