"""The permissions and dependencies in the station's systemd unit."""

import shutil
import subprocess

import pytest

from fedgame_edge import InputError, Station
from fedgame_edge.schema.settings import Profile
from fedgame_edge.service import systemd_unit
from fedgame_edge.storage import profiles
from tests.conftest import require_dependency

RELAY_UNIT = (profiles.PROFILE_DIRECTORY / "fedgame-ocpp-relay.service").read_text()


def parse_unit(text):
    settings = {}
    for line in text.splitlines():
        name, _, value = line.partition("=")
        settings.setdefault(name, []).extend(value.split())
    return settings


def install_with_sources(directory, *sources):
    with Station(directory / "state", timezone="UTC") as station:
        station.configure(sources=sources)
    systemd_unit.install_unit(directory / "state", Profile(), directory)
    return parse_unit((directory / systemd_unit.UNIT_NAME).read_text())


def test_station_that_reads_the_relay_log_is_in_its_group(tmp_path):
    relay = parse_unit(RELAY_UNIT)
    unit = install_with_sources(tmp_path, f"file:{relay['ExecStart'][-1]}")
    assert unit["SupplementaryGroups"] == relay["Group"]
    assert int(relay["LogsDirectoryMode"][0], 8) & 0o050 == 0o050 and not int(relay["UMask"][0], 8) & 0o040
    assert unit["PrivateDevices"] == ["yes"] and "DeviceAllow" not in unit and "Wants" not in unit


def test_station_with_a_serial_meter_may_open_that_port(tmp_path):
    unit = install_with_sources(tmp_path, "modbus:///dev/ttymxc4?model=em24", "evcc://localhost")
    assert "PrivateDevices" not in unit and unit["DevicePolicy"] == ["closed"]
    assert "/dev/ttymxc4" in unit["DeviceAllow"] and {"dialout", "uucp"} & set(unit["SupplementaryGroups"])
    analyze = require_dependency(shutil.which("systemd-analyze"), "systemd")
    result = subprocess.run([analyze, "verify", tmp_path / systemd_unit.UNIT_NAME], capture_output=True, text=True)
    assert systemd_unit.UNIT_NAME not in result.stderr


@pytest.mark.parametrize(
    ("port", "device_units"),
    [("/dev/ttyUSB0", []), ("/dev/serial/by-id/usb-FTDI-port0", []), ("/dev/ttySC0", ["dev-ttySC0.device"])],
)
def test_serial_drivers_are_loaded_before_systemd_resolves_device_allow(tmp_path, port, device_units):
    install_with_sources(tmp_path, f"modbus://{port}?model=em24")
    unit_section = parse_unit((tmp_path / systemd_unit.UNIT_NAME).read_text().partition("[Service]")[0])
    expected = ["modprobe@usbserial.service", "modprobe@cdc_acm.service", *device_units]
    assert unit_section["Wants"] == expected and unit_section["After"] == ["network.target", *expected]


def test_unit_path_that_links_to_a_state_file_is_rejected(tmp_path):
    (tmp_path / systemd_unit.UNIT_NAME).symlink_to(tmp_path / "state/station.db")
    with pytest.raises(InputError, match="own files"):
        install_with_sources(tmp_path)
    assert (tmp_path / "state/station.db").read_bytes().startswith(b"SQLite")


@pytest.mark.parametrize("port", ["/dev/tty%0AUser=root", "/dev/../etc/shadow", "/dev/tty%25h"])
def test_unsafe_serial_port_name_is_rejected(tmp_path, port):
    with pytest.raises(InputError, match="cannot use the serial port"):
        install_with_sources(tmp_path, f"modbus://{port}?model=em24")
