"""Supervises the broker that `serve` runs: Mosquitto for a fleet with TLS, the embedded broker for one on loopback."""

import logging
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from pathlib import Path

from fedgame_coordinator.brokers.config_files import get_local_address
from fedgame_coordinator.schema import FleetSettings
from fedgame_coordinator.util import subprocesses
from fedgame_edge.util.errors import InputError, LinkError

log = logging.getLogger(__name__)

START_TIMEOUT_S = 30
PORT_RELEASE_TIMEOUT_S = 3  # the previous run's broker may still be stopping
POLL_INTERVAL_S = 0.05
OUTPUT_TIMEOUT_S = 2
# Ubuntu 26.04 enforces an AppArmor profile that lets Mosquitto read its configuration only from /etc/mosquitto. The
# profile includes `local/mosquitto` for the administrator's rules, which package upgrades preserve.
APPARMOR_PROFILE_PATH = "/etc/apparmor.d/mosquitto"
APPARMOR_LOCAL_RULES_PATH = "/etc/apparmor.d/local/mosquitto"


def format_apparmor_rules(broker_directory: Path) -> list[str]:
    """Return rules for only the files that Mosquitto opens. The coordinator's own key is not among them."""
    # `?` stays a wildcard, which matches itself too: apparmor_parser compiles an escaped one as a quantifier.
    escaped = re.sub(r'[\\"*\[\]{}^]', r"\\\g<0>", str(broker_directory))
    return [
        f'"{escaped}/{{mosquitto.conf,openssl.cnf,acl,authority.pem,server.pem,revoked.pem}}" r,',
        f'"{escaped}/" r,',
        f'"{escaped}/mosquitto.db{{,.new}}" rwk,',
    ]


def format_apparmor_command(broker_directory: Path) -> str:
    """Return the shell command with which root appends the rules and reloads the profile."""
    rules = shlex.join(format_apparmor_rules(broker_directory))
    append_command = f"printf '\\n%s\\n' {rules} >> {APPARMOR_LOCAL_RULES_PATH}"
    return f"{append_command} && apparmor_parser --replace {APPARMOR_PROFILE_PATH}"


def find_mosquitto() -> str | None:
    return shutil.which("mosquitto", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/usr/local/sbin"]))


class _OutputReader(threading.Thread):
    """Logs each line from the broker's output pipe, and keeps the last ones to explain a failed start."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(name="broker output", daemon=True)
        self._descriptor = descriptor
        self._last_lines: deque[str] = deque(maxlen=3)

    def run(self) -> None:
        with os.fdopen(self._descriptor, errors="replace") as pipe:
            for line in pipe:
                message = re.sub(r"^\d[\dT:-]*: ", "", line.strip())  # without Mosquitto's timestamp
                log.warning("broker: %s", message)
                self._last_lines.append(message)

    def read_last_lines(self) -> str:
        """Call this after the broker has exited."""
        self.join(OUTPUT_TIMEOUT_S)
        return " ".join(self._last_lines)


class ManagedBroker:
    def __init__(self, settings: FleetSettings, directory: Path) -> None:
        self._host = get_local_address(settings.listen)
        self._port = settings.broker.port
        self._directory = directory
        self._process: subprocess.Popen[bytes] | None = None
        self._is_mosquitto = settings.broker.tls
        if self._is_mosquitto:
            mosquitto = find_mosquitto()
            if mosquitto is None:
                raise InputError("Mosquitto is not installed: install it, or name a broker with --broker")
            self._command = [mosquitto, "-c", str(directory / "mosquitto.conf")]
        else:
            self._command = [sys.executable, "-m", f"{__package__}.embedded", self._host, str(self._port)]

    def ensure_running(self) -> None:
        if self._is_running():
            return
        if self._process:
            log.warning("the broker stopped with status %s; starting it again", self._process.returncode)
        if not self._wait_for_free_port():
            raise LinkError(f"another program listens on {self._host}:{self._port}: stop it, or name it with --broker")
        output_reader = self._spawn_broker()
        if self._wait_until_listening():
            return
        if self.was_killed():
            raise LinkError("the broker was killed as it started")
        self.stop_process()
        output = output_reader.read_last_lines()
        # This process wrote the file, as the same user, so only mandatory access control can deny it to Mosquitto.
        if "Unable to open config file" in output:
            raise LinkError(
                f"Mosquitto is denied access to {self._directory}. If AppArmor confines it, as on Ubuntu 26.04, "
                f"run this as root and start again: {format_apparmor_command(self._directory)}"
            )
        # Mosquitto does not start if a power cut truncated its persistence file. Stations resend its messages.
        persistence_path = self._directory / "mosquitto.db"
        if not persistence_path.exists():
            raise LinkError(f"the broker did not start: {output or 'it printed no error'}")
        persistence_path.unlink()
        self.ensure_running()

    def was_killed(self) -> bool:
        """Return whether the process ended by SIGKILL. After any other exit, a restart would fail again."""
        try:
            return self._process is not None and self._process.wait(0.5) == -signal.SIGKILL
        except subprocess.TimeoutExpired:
            return False

    def stop_process(self) -> None:
        if self._process:
            subprocesses.stop_processes(self._process)
        self._process = None

    def _spawn_broker(self) -> _OutputReader:
        environment = {"OPENSSL_CONF": str(self._directory / "openssl.cnf"), **os.environ}  # os.environ overrides it
        read_descriptor, write_descriptor = os.pipe()
        output_reader = _OutputReader(read_descriptor)
        output_reader.start()
        with os.fdopen(write_descriptor, "wb") as pipe:
            self._process = subprocesses.spawn_process(self._command, pipe, environment if self._is_mosquitto else None)
        return output_reader

    def _is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def _wait_for_free_port(self) -> bool:
        deadline = time.monotonic() + PORT_RELEASE_TIMEOUT_S
        while time.monotonic() < deadline:
            if not self._is_port_open():
                return True
            time.sleep(POLL_INTERVAL_S)
        return False

    def _wait_until_listening(self) -> bool:
        deadline = time.monotonic() + START_TIMEOUT_S
        while self._is_running() and time.monotonic() < deadline:
            if self._is_port_open():
                return True
            time.sleep(POLL_INTERVAL_S)
        return False

    def _is_port_open(self) -> bool:
        with socket.socket(socket.AF_INET6 if ":" in self._host else socket.AF_INET) as probe:
            return probe.connect_ex((self._host, self._port)) == 0
