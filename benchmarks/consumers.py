"""Feeds the forecasts of real stations to the real EMHASS and the real Home Assistant.

The latest release of each is installed in its own environment, under FEDGAME_CONSUMERS. `micromamba` provides the
environment's Python version if the machine lacks it.
"""

import json
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime, timedelta
from pathlib import Path

from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_coordinator.util import subprocesses
from fedgame_edge import Station
from fedgame_edge.schema.enrollment import Broker
from fedgame_edge.timeseries.load_series import LoadSeries
from fedgame_edge.transport.mqtt_client import MqttClient
from tests.support import targets
from tests.support.doc_examples import find_example
from tests.support.live_fleet import COMMAND, run_plain_mosquitto, simulate_recent_load, wait_until
from tests.support.targets import print_measurement

ENVIRONMENTS = Path(os.environ.get("FEDGAME_CONSUMERS", Path.home() / ".cache/fedgame-edge/consumers"))
SCRIPTS = targets.ROOT / "benchmarks/support/consumers"
ZONE = "Europe/London"
EMHASS_STEP_MIN = 15  # as in the manual's examples
MAX_ATTRIBUTE_BYTES = 16_384
# With a limit: the load, the warnings, and for two days the energy, the peak, and two figures for each of two risks.
SENSORS_PER_STATION = 14


def require_python(name, python_version):
    """Require Python `python_version` or micromamba, unless the environment `name` already exists."""
    requirement = targets.require_program(f"python{python_version}", "micromamba")
    return targets.Requirement(
        requirement.description, lambda: (ENVIRONMENTS / name / "bin/python").exists() or requirement.is_met()
    )


def create_environment(name, python_version, *packages):
    """Create or upgrade the environment `name`, and return the path of its Python."""
    directory = ENVIRONMENTS / name
    python = directory / "bin/python"
    if not python.exists():
        if interpreter := shutil.which(f"python{python_version}"):
            subprocess.run([interpreter, "-m", "venv", directory], check=True)
        else:
            create = ["micromamba", "create", "-qy", "-p", directory, "-c", "conda-forge"]
            subprocess.run([*create, f"python={python_version}", "pip"], check=True)
    install_packages(python, *packages)
    return python


def install_packages(python, *packages):
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--upgrade", *packages], check=True)


def get_version(python, package):
    code = f"from importlib.metadata import version; print(version({package!r}))"
    return subprocess.check_output([python, "-c", code], text=True).strip()


def run_script(python, script, *arguments):
    result = subprocess.run(["nice", python, SCRIPTS / script, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{script} failed:\n{result.stderr[-4000:]}")
    return result.stderr


def start_station(stack, directory, load, interval_min, limit_kw, **outputs):
    station = stack.enter_context(Station(directory, timezone=ZONE))
    station.import_load(load, interval_min=interval_min)
    station.set_site_limit(limit_kw)
    station.configure(**outputs)
    station.start()
    return station


@contextmanager
def run_emhass(python, directory, token):
    """Start EMHASS's web server, and yield its port."""
    (port,) = find_free_ports(1)
    log = directory / "emhass.log"
    command = ["nice", python, SCRIPTS / "serve_emhass.py", directory, port, ZONE, EMHASS_STEP_MIN]
    with log.open("wb") as output:
        process = subprocesses.spawn_process(list(map(str, command)), output, {**os.environ, "EMHASS_API_TOKEN": token})

    def is_listening():
        if process.poll() is not None:
            sys.exit(f"EMHASS exited:\n{log.read_text()[-4000:]}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(is_listening, 300)
        yield port
    finally:
        subprocesses.stop_processes(process)


def post_to_emhass(port, token, body):
    """Post `body` with the manual's curl command. Return the planned load in W by timestamp."""
    curl = find_example("forecasts.md", "dayahead-optim").replace("localhost:5000", f"127.0.0.1:{port}")
    env = {**os.environ, "EMHASS_API_TOKEN": token}
    result = subprocess.run(curl, shell=True, input=body, text=True, env=env, capture_output=True)
    if result.returncode:
        sys.exit(f"EMHASS refused the request:\n{result.stdout}{result.stderr}")
    request = urllib.request.Request(f"http://127.0.0.1:{port}/api/v1/plan", None, {"Authorization": f"Bearer {token}"})
    with urllib.request.urlopen(request) as response:
        plan = json.load(response)["plan"]
    return {datetime.fromisoformat(row["timestamp"]).timestamp(): row["P_Load"] for row in plan}


@targets.requires("curl", require_python("emhass", "3.12"))
def measure_emhass(table):
    """Post both examples of the manual to EMHASS, and check that its plans use exactly that load."""
    python = create_environment("emhass", "3.12", "emhass")
    print_measurement("EMHASS's version", get_version(python, "emhass"))
    token = secrets.token_hex(16)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        emhass_port = stack.enter_context(run_emhass(python, directory, token))
        port = find_free_ports(1)[0]
        state = directory / "station"
        station = start_station(stack, state, simulate_recent_load(1, 60, "street"), 15, None, http=str(port))
        arguments = shlex.split(find_example("forecasts.md", "--format emhass"))[1:]
        code = find_example("forecasts.md", "load_power_forecast").replace("localhost:8080", f"localhost:{port}")
        commands = {"alone": [*COMMAND, *arguments, "--state", state], "with the home": [sys.executable, "-c", code]}
        bodies = {label: subprocess.check_output(command, text=True) for label, command in commands.items()}
        forecast = station.forecast(datetime.fromisoformat(json.loads(bodies["alone"])["made_at"]))
        plans_w = {label: post_to_emhass(emhass_port, token, body) for label, body in bodies.items()}
    for label, body in bodies.items():
        given = json.loads(body)["load_power_forecast"]
        given_w = {datetime.fromisoformat(time).timestamp(): watts for time, watts in given.items()}
        worst_w = max(abs(watts - given_w[time_s]) for time_s, watts in plans_w[label].items())
        table.check_at_most(f"{label}: EMHASS's load against what it was given, worst W", worst_w, 1, ".1f")
    means_kw = {time.timestamp(): kw for time, kw in zip(forecast.times, forecast.mean_kw, strict=True)}
    steps_s = sorted(plans_w["alone"].keys() & plans_w["with the home"].keys())
    table.check_at_least(
        "quarter hours planned", len(steps_s), 91
    )  # a day of 23 hours, less a step between the two plans
    worst_w = max(abs(plans_w["alone"][time_s] - 1000 * means_kw[time_s]) for time_s in steps_s[1:])
    table.check_at_most("its load against the mean of each quarter hour, worst W", worst_w, 5, ".1f")
    added_w = min(plans_w["with the home"][time_s] - plans_w["alone"][time_s] for time_s in steps_s[1:])
    table.check_at_least("the least load that the home adds, W", added_w, 100, ".0f")


def read_retained_summaries(port, count):
    """Return each station's summary by its id, once `count` stations have published."""
    summaries = {}
    with closing(MqttClient(Broker("mqtt", "127.0.0.1", port), "check", None, 10)) as client:
        client.connect(["fedgame-edge/+/forecast/summary"])

        def has_all_summaries():
            if message := client.receive_message(1):
                summaries[message.topic.split("/")[1]] = json.loads(message.payload)
            return len(summaries) == count

        wait_until(has_all_summaries)
    return summaries


def discover_sensors(python, directory, port):
    """Start a new Home Assistant. Return its sensors by unique id, and its log."""
    directory.mkdir()
    log = run_script(python, "discover_with_home_assistant.py", directory, port, 2 * SENSORS_PER_STATION)
    sensors = json.loads((directory / "sensors.json").read_text()).values()
    return {sensor["unique_id"]: sensor for sensor in sensors}, log


@targets.requires("mosquitto", require_python("home-assistant", "3.14"))
def measure_home_assistant(table):
    """Run two stations on one broker with default topics. One has the longest curve: megawatts, at five minutes."""
    python = create_environment("home-assistant", "3.14", "homeassistant")
    print_measurement("Home Assistant's version", get_version(python, "homeassistant"))
    for integration in ("mqtt", "hassio"):
        (manifest,) = python.parents[1].glob(
            f"lib/*/site-packages/homeassistant/components/{integration}/manifest.json"
        )
        install_packages(python, *json.loads(manifest.read_text())["requirements"])
    large = simulate_recent_load(2, 60, "district")
    large = LoadSeries(large.start_s, large.interval_s, large.kw * (9000 / large.kw.max()))
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        port, publish_message = stack.enter_context(run_plain_mosquitto(directory))
        publish = f"mqtt://127.0.0.1:{port}"
        with ExitStack() as stations:  # stopped first, so that both readers see the same retained forecast
            start_station(stations, directory / "small", simulate_recent_load(1, 5, "street"), 15, 60, publish=publish)
            start_station(stations, directory / "large", large, 5, 9500, publish=publish)
            read_retained_summaries(port, 2)
        summaries = read_retained_summaries(port, 2)
        after_stop, _ = discover_sensors(python, directory / "after stop", port)
        topics = {f"fedgame-edge/{station_id}/forecast": summary for station_id, summary in summaries.items()}
        for topic in topics:  # as a broker retains it while the station runs, or after both have lost power
            publish_message(f"{topic}/availability", "online", retain=True)
        sensors, log = discover_sensors(python, directory / "online", port)
        for topic, summary in topics.items():
            made_at = datetime.fromisoformat(summary["made_at"]) - timedelta(hours=1)
            publish_message(f"{topic}/summary", json.dumps(summary | {"made_at": made_at.isoformat()}), retain=True)
        after_power_cut, _ = discover_sensors(python, directory / "after power cut", port)
    for label, found in (("the stations stopped", after_stop), ("a power cut of an hour", after_power_cut)):
        unavailable_count = sum(sensor["state"] == "unavailable" for sensor in found.values())
        table.check_at_least(
            f"sensors unavailable in a restart after {label}", unavailable_count, 2 * SENSORS_PER_STATION
        )
    table.check_at_least("sensors discovered", len(sensors), 2 * SENSORS_PER_STATION)
    log_warnings = [line for line in log.splitlines() if line.startswith(("WARNING", "ERROR"))]
    table.check_at_most("warnings and errors in Home Assistant's log", len(log_warnings), 0)
    for line in log_warnings:
        print(line)
    if not sensors:
        return
    table.check_at_most(
        "the largest attributes, bytes", max(each["stored_bytes"] for each in sensors.values()), MAX_ATTRIBUTE_BYTES
    )
    for station_id, summary in summaries.items():
        label = f"at {summary['interval_min']:g} minutes"
        load = sensors[f"fedgame_{station_id}"]
        hours = len(load["stored"].get("mean_kw", [])) * summary["interval_min"] / 60
        table.check_at_least(f"{label}: hours of the curve that its recorder stores", hours, 48, ".0f")
        expected = get_expected_states(summary) | {"": load["stored"].get("mean_kw", [None])[0]}
        wrong = [key for key, value in expected.items() if not has_state(sensors[f"fedgame_{station_id}{key}"], value)]
        table.check_at_most(f"{label}: sensors with a wrong state {' '.join(wrong)}", len(wrong), 0)


def get_expected_states(summary):
    states = {"_warnings": len(summary["warnings"])}
    for day_name, day in zip(("today", "tomorrow"), summary["days"], strict=False):
        states[f"_energy_{day_name}"] = day["kwh_mean"]
        states[f"_peak_{day_name}"] = day["peak_P50"]
        for kind, risk in day["risks"].items():
            states[f"_{kind}_chance_{day_name}"] = 100 * risk["chance"]
            states[f"_{kind}_headroom_{day_name}"] = risk["headroom_kw"]
    return states


def has_state(sensor, value):
    return (
        value is not None
        and sensor["state"] not in ("unknown", "unavailable")
        and abs(float(sensor["state"]) - value) < 0.01
    )


if __name__ == "__main__":
    targets.run_benchmark(measure_emhass, measure_home_assistant)
