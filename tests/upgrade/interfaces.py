"""Captures what users and their programs see: on a86b465 for the fixtures, and on the current code for the tests."""

import json
import math
import re
import urllib.error
import urllib.request
from datetime import UTC, datetime, timedelta

import onnx
import typer
from paho.mqtt import client as mqtt
from typer.testing import CliRunner

from fedgame_edge import Station
from tests.upgrade import internals

STATION_NAMES = ("member", "custom", "standalone")
HISTORY_DAYS = 24


def run_command(*arguments):
    """Return the standard output of a command. `doctor` may exit with 1."""
    result = CliRunner().invoke(internals.app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0 or arguments[0] == "doctor", result.output
    return result.stdout


def run_json_command(*arguments):
    return json.loads(run_command(*arguments, "--json"))


def list_command_line(command=None, path=("fedgame-edge",)):
    """Yield a line for each command, argument, flag, choice and documented environment variable."""
    command = command or typer.main.get_command(internals.app)
    prefix = " ".join(path)
    yield prefix
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        names = [f"ARGUMENT{arguments.index(parameter) + 1}"] if parameter in arguments else parameter.opts
        properties = ["" if parameter in arguments or parameter.is_flag else "VALUE"]
        properties += [] if parameter.required else ["is optional"]
        properties += ["is repeatable"] if parameter.multiple or parameter.nargs < 0 else []
        properties += [f"is negated by {name}" for name in parameter.secondary_opts]
        usage = (parameter.get_help_record(typer.Context(command)) or [""])[0]
        for choices in re.findall(r"[<\[]([\w-]+(?:\|[\w-]+)+)[>\]]", usage):
            properties += [f"accepts {choice}" for choice in choices.split("|")]
        # Typer derives the variable from the parameter's Python name; the manual derives it from the flag.
        variable = parameter.envvar or format_variable(path, parameter.name)
        is_automatic = getattr(parameter, "allow_from_autoenv", True)
        if parameter.envvar or (is_automatic and variable == format_variable(path, names[0].lstrip("-"))):
            properties.append(f"reads ${variable}")
        yield from (f"{prefix} {name} {each}".strip() for name in names for each in properties)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_command_line(subcommand, (*path, name))


def format_variable(path, option):
    return "_".join(["fedgame", *path[1:], option]).upper().replace("-", "_")


def list_key_paths(value, path=""):
    """Yield the path of each key in JSON data. A key that is a station's name, a time or a sentence becomes `*`."""
    if isinstance(value, list):
        for item in value:
            yield from list_key_paths(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            is_data = key in STATION_NAMES or key[0].isdigit() or key.count(" ") > 3
            item_path = f"{path}.{'*' if is_data else key}"
            yield item_path
            yield from list_key_paths(item, item_path)


def parse_columns(text):
    return {column: index for index, column in enumerate(text.partition("\n")[0].strip().split(","))}


def parse_metrics(text):
    """Return the label names of each Prometheus metric."""
    samples = re.findall(r"^(fedgame_\w+)(?:\{(.*)\})? ", text, re.MULTILINE)
    return {name: dict.fromkeys(re.findall(r'(\w+)="', labels)) for name, labels in samples}


def fetch_text(url, data=None, token=""):
    request = urllib.request.Request(url, data, {"Authorization": f"Bearer {token}"})
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
    except urllib.error.HTTPError as error:  # /health has a body with status 503 too
        response = error
    with response:
        return response.read().decode()


def format_prices(start, hour_count):
    rows = (f"{(start + timedelta(hours=hour)).isoformat()},{hour * 37 % 50 - 5.5}\n" for hour in range(hour_count))
    return "time,price\n" + "".join(rows)


def get_load_end(now_s):
    """Return the time at which the fixtures' readings end."""
    return datetime.fromtimestamp(now_s // 300 * 300, UTC)


def capture_station_state(state_directory, now_s):
    """Return what a station has stored, through its commands and the SDK. It has no forecast values."""
    commands = ("status", "site", "signal", "history list")
    state = {command: run_json_command(*command.split(), "--state", state_directory) for command in commands}
    end = get_load_end(now_s)
    with Station(state_directory) as station:
        # The stop names no connector. With a second one in use, only the stored OCPP checkpoint can assign it.
        start = {"connectorId": 2, "meterStart": 0, "timestamp": end.isoformat()}
        station.record_ocpp("CP1", [2, "second start", "StartTransaction", start], end)
        stop = {"transactionId": 7, "meterStop": 30_000, "timestamp": end.isoformat()}
        station.record_ocpp("CP1", [2, "stop", "StopTransaction", stop], end)
        station.flush()
        state["load_kw"] = station.load_kw(end - timedelta(days=HISTORY_DAYS), end, 60)
    return state


def capture_coordinator_state(state_directory):
    state = ("--state", state_directory)
    reports = {each: run_json_command("coordinator", each, *state) for each in ("status", "signal", "group", "total")}
    return reports | {
        "signal-token": run_command("coordinator", "signal-token", *state).strip(),
        "exchange-time": re.findall(r"\d\d:\d\d|\w+/\w+", run_command("coordinator", "exchange-time", *state)),
    }


def capture_station_commands(root, now_s):
    state = ("--state", root / "member")
    forecast = ("forecast", "--above", 20, *state, "--format")
    run_command("export", root / "site.onnx", *state)
    graph = onnx.load(root / "site.onnx").graph
    return {
        **{f"forecast {form}": json.loads(run_command(*forecast, form)) for form in ("json", "emhass")},
        **{f"forecast {form}": parse_columns(run_command(*forecast, form)) for form in ("csv", "days")},
        "history export": parse_columns(run_command("history", "export", "--interval", "1d", *state)),
        "export inputs": dict.fromkeys(each.name for each in graph.input),
        "export outputs": dict.fromkeys(each.name for each in graph.output),
        "profiles": {name: {"description": each["description"]} for name, each in run_json_command("profiles").items()},
    }


def capture_running_station(root, now_s):
    """Return the HTTP and MQTT outputs. Every address in the fixture's settings is replaced before it starts."""
    (http_port,) = internals.find_free_ports(1)
    payloads = {}
    with internals.run_plain_mosquitto(root) as (broker_port, _), Station(root / "standalone") as station:
        subscriber = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        subscriber.on_message = lambda _client, _data, message: payloads.update({message.topic: message.payload})
        subscriber.connect("127.0.0.1", broker_port)
        subscriber.subscribe("#")
        publish = f"mqtt://127.0.0.1:{broker_port}/forecast?above=20"
        station.configure(sources=[], signals={}, publish=publish, http=f"127.0.0.1:{http_port}")
        station.start()
        topics = {"forecast", "forecast/curve", "forecast/summary"}
        internals.wait_until(lambda: subscriber.loop(0.01) == 0 and topics <= payloads.keys())
        subscriber.disconnect()
        url = f"http://127.0.0.1:{http_port}"
        # An empty config removes a sensor that does not apply to this station.
        sensors = {topic: payload for topic, payload in payloads.items() if topic.endswith("/config") and payload}
        return {
            **{f"MQTT {topic}": json.loads(payloads[topic]) for topic in topics},
            "MQTT discovery": {topic.split("/")[-2]: json.loads(payload) for topic, payload in sensors.items()},
            **{path: json.loads(fetch_text(url + path)) for path in ("/forecast?above=20", "/health")},
            "/metrics": parse_metrics(fetch_text(f"{url}/metrics")),
            "doctor": run_json_command("doctor", "--state", root / "standalone"),
        }


def capture_coordinator_interfaces(root, now_s):
    state = ("--state", root / "coordinator")
    (port,) = internals.find_free_ports(1)
    url = f"http://127.0.0.1:{port}"
    token = run_command("coordinator", "signal-token", *state).strip()
    prices = format_prices(get_load_end(now_s), 3)
    (root / "wind.csv").write_text(prices)
    with internals.serve_fleet_page(root / "coordinator", f"127.0.0.1:{port}"):
        paths = ("/fleet.json", "/health", "/total.json", "/signals")
        return {
            **{path: json.loads(fetch_text(url + path, token=token)) for path in paths},
            "/total.csv": parse_columns(fetch_text(f"{url}/total.csv")),
            "/metrics": parse_metrics(fetch_text(f"{url}/metrics")),
            "POST /signals": json.loads(fetch_text(f"{url}/signals/wind", prices.encode(), token)),
            "signal FILE": run_json_command("coordinator", "signal", "wind", root / "wind.csv", *state),
            "invite": run_json_command("coordinator", "invite", "another", *state),
        }


def capture_simulation(root, now_s):
    start = datetime(2025, 1, 6, tzinfo=UTC)
    rows = (
        f"{(start + timedelta(hours=hour)).isoformat()},{hour % 24 + hour % 7},{9 + 8 * math.sin(hour / 4):.1f}\n"
        for hour in range(12 * 24)
    )
    (root / "fleet.csv").write_text("time,member (kW),custom (kW)\n" + "".join(rows))
    options = ("--test-days", 2, "--origin-time", "12:00", "--above", 20, "--compare", "none", "--device", "cpu")
    report = run_json_command("simulate", root / "fleet.csv", "--out", root / "out", *options)
    assert json.loads((root / "out/report.json").read_text()).keys() == report.keys()
    return {
        "simulate": report,
        **{path.name: parse_columns(path.read_text()) for path in sorted((root / "out").glob("*.csv"))},
        "convert": parse_columns(run_command("convert", root / "fleet.csv")),
    }


CAPTURES = {
    "station commands": capture_station_commands,
    "running station": capture_running_station,
    "coordinator": capture_coordinator_interfaces,
    "simulation": capture_simulation,
}
