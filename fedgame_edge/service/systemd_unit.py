"""Installs the station's systemd unit, with only the permissions that its sources need."""

import grp
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from string import Template

from fedgame_edge.ingest.sources.source import parse_source_url
from fedgame_edge.schema.settings import Profile
from fedgame_edge.storage import profiles
from fedgame_edge.storage.output_files import write_output
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.util.errors import InputError, StorageError

RELAY_GROUP = "fedgame"  # as in the relay's unit
RELAY_LOG_DIRECTORY = "/var/log/fedgame-ocpp/"
_SERIAL_GROUPS = ("dialout", "uucp")
_SERIAL_PORT = re.compile(r"/dev/[\w:+-][\w.:+-]*(/[\w:+-][\w.:+-]*)*")
# systemd resolves a device path only at start. A USB adapter may appear later, or return with another number.
_USB_ADAPTER_MODULES = {"char-ttyUSB": "usbserial", "char-ttyACM": "cdc_acm"}
_FIXED_PORT = re.compile(r"/dev/(tty(?!USB|ACM)[A-Za-z][A-Za-z0-9]*)")
UNIT_NAME = "fedgame-edge.service"
UNIT_DIRECTORY = Path("/etc/systemd/system")


def format_dependencies(sources: Sequence[str]) -> str:
    """Return the [Unit] lines that delay the start until systemd can resolve each DeviceAllow entry.

    It ignores a device group that is not yet in /proc/devices, and a port whose node does not yet exist.
    """
    ports = _list_serial_ports(sources)
    if not ports:
        return ""
    units = [f"modprobe@{module}.service" for module in _USB_ADAPTER_MODULES.values()]
    units += [f"dev-{match[1]}.device" for match in map(_FIXED_PORT.fullmatch, ports) if match]
    return "".join(f"{setting}={' '.join(units)}\n" for setting in ("Wants", "After"))


def format_permissions(sources: Sequence[str]) -> str:
    ports = _list_serial_ports(sources)
    groups = []
    if _reads_relay_logs(sources) or _has_group(RELAY_GROUP):
        groups.append(RELAY_GROUP)
    if ports:
        groups.append(next(filter(_has_group, _SERIAL_GROUPS), _SERIAL_GROUPS[0]))
        lines = ["DevicePolicy=closed", *(f"DeviceAllow={device} rw" for device in (*ports, *_USB_ADAPTER_MODULES))]
    else:
        lines = ["PrivateDevices=yes"]
    if groups:
        lines.append(f"SupplementaryGroups={' '.join(groups)}")
    return "\n".join(lines)


def create_groups(sources: Sequence[str]) -> None:
    """Create the relay's group: a unit with a missing group does not start, and the relay may be installed later."""
    if _reads_relay_logs(sources) and not _has_group(RELAY_GROUP):
        try:
            subprocess.run(["groupadd", "--system", RELAY_GROUP], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise InputError(f"the station needs the relay's group: create the group {RELAY_GROUP}") from error


def _list_serial_ports(sources: Sequence[str]) -> list[str]:
    urls = map(parse_source_url, sources)
    ports = sorted({url.path for url in urls if url.scheme == "modbus" and not url.parts.netloc})
    for port in ports:
        if not _SERIAL_PORT.fullmatch(port):
            raise InputError(f"a service cannot use the serial port {port!r}: give its plain name under /dev")
    return ports


def _reads_relay_logs(sources: Sequence[str]) -> bool:
    urls = map(parse_source_url, sources)
    return any(url.scheme == "file" and url.path.startswith(RELAY_LOG_DIRECTORY) for url in urls)


def _has_group(name: str) -> bool:
    try:
        grp.getgrnam(name)
    except KeyError:
        return False
    return True


def _quote_path(path: Path | str) -> str:
    if not (text := str(path)).isprintable() or set(text) & set("\"\\$'"):
        raise InputError(f"a service cannot use {text!r}: it has a quote, backslash, dollar sign or control character")
    return '"' + text.replace("%", "%%") + '"'


def install_unit(state_path: Path, profile: Profile, unit_directory: Path) -> bool:
    """Write and enable the unit. Return whether it was also started."""
    sources = StateDirectory(state_path).settings.read_settings().sources
    text = Template((profiles.PROFILE_DIRECTORY / UNIT_NAME).read_text("utf-8")).substitute(
        command=f"{_quote_path(sys.executable)} -m fedgame_cli run --state {_quote_path(state_path.resolve())}",
        state=_quote_path(state_path.resolve()),
        user=state_path.stat().st_uid,
        memory_mb=profile.memory_mb,
        dependencies=format_dependencies(sources),
        access=format_permissions(sources),
    )
    try:
        (wants_directory := unit_directory / "multi-user.target.wants").mkdir(parents=True, exist_ok=True)
        with write_output(unit_directory / UNIT_NAME, state_path) as temporary_path:
            temporary_path.write_text(text, "utf-8")
        (wants_directory / UNIT_NAME).unlink(missing_ok=True)
        (wants_directory / UNIT_NAME).symlink_to(Path("..", UNIT_NAME))
        os.sync()
    except (OSError, StorageError) as error:
        reason = getattr(error.__cause__ or error, "strerror", error)
        raise InputError(f"cannot write to {unit_directory}: {reason}", code="unit_directory_not_writable") from error
    if unit_directory != UNIT_DIRECTORY or not Path("/run/systemd/system").is_dir():
        return False
    create_groups(sources)
    for action in (["daemon-reload"], ["restart", UNIT_NAME]):
        if subprocess.run(["systemctl", *action], check=False).returncode:
            raise InputError(f"the unit is installed, but `systemctl {' '.join(action)}` failed")
    return True
