"""Host requirements: the AppArmor rules for Mosquitto, and the container files in deploy/."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from fedgame_coordinator.brokers import config_files, process
from fedgame_coordinator.brokers.process import ManagedBroker
from fedgame_coordinator.schema import FleetSettings
from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_edge import LinkError
from fedgame_edge.schema.enrollment import Broker
from tests.support.doc_examples import find_example
from tests.support.targets import ROOT


def create_settings():
    port, enrollment_port = find_free_ports(2)
    return FleetSettings(
        "localhost", "127.0.0.1", enrollment_port, Broker("mqtts", "localhost", port), runs_broker=True
    )


def test_unreadable_configuration_keeps_the_persistence_file_and_prints_apparmor_rules(mosquitto, tmp_path):
    """Mosquitto reports a missing mosquitto.conf exactly as it reports one that AppArmor denies."""
    (tmp_path / "mosquitto.db").write_bytes(b"queued messages")
    with pytest.raises(LinkError, match=r"AppArmor.*/etc/apparmor\.d/local/mosquitto") as failure:
        ManagedBroker(create_settings(), tmp_path).ensure_running()
    assert f'"{tmp_path}/mosquitto.db{{,.new}}" rwk,' in str(failure.value)
    assert (tmp_path / "mosquitto.db").read_bytes() == b"queued messages"


def test_other_start_failure_quotes_the_brokers_error(mosquitto, tmp_path):
    (tmp_path / "mosquitto.conf").write_text("no_such_option true\n")
    with pytest.raises(LinkError, match=r"did not start: .*no_such_option"):
        ManagedBroker(create_settings(), tmp_path).ensure_running()


def test_apparmor_rules_cover_each_file_in_the_configuration_and_match_the_manual():
    directory = Path("/var/lib/fedgame-coordinator/broker")
    rules = process.format_apparmor_rules(directory)
    configuration = config_files._format_mosquitto_config(create_settings(), directory)
    configured_files = set(re.findall(f"{directory}/(\\S+)", configuration))
    assert set(re.search(r"{(.*)}", rules[0])[1].split(",")) == {"mosquitto.conf", "openssl.cnf", *configured_files}
    assert find_example("deploying.md", "rwk").splitlines() == rules


def test_apparmor_command_appends_a_path_as_literal_text(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "APPARMOR_LOCAL_RULES_PATH", tmp_path / "local")
    (tmp_path / "local").write_text("# no final newline")
    command = process.format_apparmor_command(Path("""/srv/it's $HOME/"*"/{a,b}%s"""))
    subprocess.run(["sh", "-c", f"apparmor_parser() {{ :; }}; {command}"], check=True)
    lines = (tmp_path / "local").read_text().splitlines()
    assert lines[0] == "# no final newline" and r""""/srv/it's $HOME/\"\*\"/\{a,b\}%s/" r,""" in lines


def list_pip_commands(build_arguments):
    """Run the coordinator stage's pip steps in a shell in which `pip` prints its arguments."""
    stage = (ROOT / "deploy/Dockerfile").read_text().partition("AS coordinator")[2].replace("\\\n", "")
    defaults = dict(re.findall(r"^ARG (\w+)=(.*)", stage, re.MULTILINE))
    script = "\n".join(['pip() { echo "$@"; }', *re.findall(r"^RUN (.*\bpip .*)", stage, re.MULTILINE)])
    environment = {**os.environ, **defaults, **build_arguments}
    return subprocess.check_output(["sh", "-c", script], env=environment, text=True).splitlines()


def test_image_has_cuda_only_together_with_a_gpu():
    default, with_gpu = (
        yaml.safe_load((ROOT / "deploy" / name).read_text())["services"]["coordinator"]
        for name in ("compose.yaml", "compose.gpu.yaml")
    )
    install_torch, install_project = list_pip_commands(default["build"].get("args", {}))
    assert install_torch.endswith("/whl/cpu torch") and "deploy" not in default
    assert list_pip_commands(with_gpu["build"]["args"]) == [install_project]
    assert with_gpu["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    with pytest.raises(subprocess.CalledProcessError):
        list_pip_commands({"TORCH": "gpu"})
