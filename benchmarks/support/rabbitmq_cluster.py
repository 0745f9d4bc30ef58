"""A real RabbitMQ cluster on loopback, set up as docs/brokers.md says, from a fleet's own `broker/rabbitmq/`."""

import os
import shutil
import signal
import socket
from contextlib import suppress
from pathlib import Path

from fedgame_coordinator.brokers.config_files import RABBITMQ_NODE_DIRECTORY
from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_coordinator.util import subprocesses
from tests.support import targets
from tests.support.live_fleet import wait_until

REQUIREMENTS = (targets.require_program("rabbitmq-server"), targets.require_program("epmd"))
START_TIMEOUT_S = 300
_LOW_CPU_FLAGS = "+S 1:1 +SDcpu 1:1 +SDio 2 +stbt u +sbwt none +sbwtdcpu none +sbwtdio none"
_ESTABLISHED = "01"


class Node:
    def __init__(self, directory, name, port, distribution_port):
        self.directory, self.name, self.port, self.distribution_port = directory, name, port, distribution_port
        self.log = directory / "log.txt"
        self.process = None

    def configure(self, generated_config, names):
        """Copy `generated_config` unchanged. A second file lists the cluster's nodes, and overrides paths and ports."""
        etc = self.directory / "etc"
        shutil.copytree(generated_config, etc)
        lines = (etc / "conf.d/50-fedgame.conf").read_text().splitlines()
        local = [
            *(line.replace(RABBITMQ_NODE_DIRECTORY, str(etc)) for line in lines if RABBITMQ_NODE_DIRECTORY in line),
            f"mqtt.listeners.ssl.default = 127.0.0.1:{self.port}",
            "distribution.listener.interface = 127.0.0.1",
            "cluster_formation.peer_discovery_backend = classic_config",
            *(f"cluster_formation.classic_config.nodes.{number} = {name}" for number, name in enumerate(names, 1)),
        ]
        (etc / "conf.d/90-local.conf").write_text("\n".join(local) + "\n")

    def start(self, shared_env):
        env = shared_env | {
            "RABBITMQ_NODENAME": self.name,
            "RABBITMQ_DIST_PORT": str(self.distribution_port),
            "RABBITMQ_CONFIG_FILE": str(self.directory / "etc/rabbitmq.conf"),
            "RABBITMQ_CONFIG_FILES": str(self.directory / "etc/conf.d"),
            "RABBITMQ_CONF_ENV_FILE": str(self.directory / "etc/rabbitmq-env.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.directory / "etc/advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.directory / "etc/enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.directory / "data"),
            "RABBITMQ_LOG_BASE": str(self.directory / "logs"),
            "RABBITMQ_LOGS": "-",
            # Makes the script exec the Erlang VM, so that a signal to the process reaches the node itself.
            "RABBITMQ_ALLOW_INPUT": "1",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"-noinput {_LOW_CPU_FLAGS}",
        }
        with self.log.open("ab") as output:
            self.process = subprocesses.spawn_process([shutil.which("rabbitmq-server")], output, env)

    def has_started(self):
        text = self.log.read_text(errors="replace")
        assert self.process.poll() is None, text[-3000:]
        return "Server startup complete" in text

    def read_cpu_s(self):
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def has_client(self, pid):
        """Return whether the process `pid` has a connection to this node."""
        rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
        socket_names = {
            f"socket:[{row[9]}]" for row in rows if row[2].endswith(f":{self.port:04X}") and row[3] == _ESTABLISHED
        }
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if str(descriptor.readlink()) in socket_names:
                    return True
        return False


class Cluster:
    def __init__(self, root, size=3):
        self._root = root
        self._epmd_port, *ports = find_free_ports(1 + 2 * size)
        self._epmd = None
        self.nodes = [Node(root / f"node{n}", f"node{n}@localhost", ports[n], ports[size + n]) for n in range(size)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in (*(node.process for node in self.nodes), self._epmd):
            if process:
                process.send_signal(signal.SIGKILL)
                process.wait()

    def start(self, generated_config):
        env = os.environ | {
            "HOME": str(self._root),  # for the cookie that the nodes share
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(self._epmd_port),
            # These flags also apply to the short-lived Erlang VMs that a node starts.
            "ERL_AFLAGS": f"{_LOW_CPU_FLAGS} -kernel inet_dist_use_interface {{127,0,0,1}}",
            "ERL_CRASH_DUMP_SECONDS": "0",
        }
        cookie = self._root / ".erlang.cookie"
        cookie.write_text(os.urandom(16).hex())
        cookie.chmod(0o400)
        with (self._root / "epmd.log").open("wb") as output:
            self._epmd = subprocesses.spawn_process([shutil.which("epmd")], output, env)
        wait_until(self._is_epmd_listening, description="epmd")
        for node in self.nodes:
            node.configure(generated_config, [each.name for each in self.nodes])
            node.start(env)
        wait_until(lambda: all(node.has_started() for node in self.nodes), START_TIMEOUT_S, "the cluster")

    def _is_epmd_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._epmd_port)) == 0
