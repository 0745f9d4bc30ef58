"""The commands for the whole fleet: `init`, `serve`, `status`, `renew`, `retire-keys`, `backup` and `restore`."""

import gc
import signal
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fedgame_cli import options
from fedgame_cli.commands.coordinator import models
from fedgame_cli.options import COORDINATOR_STATE, DeviceOption, FleetState, Interval, Json
from fedgame_cli.output import format_optional_value, format_peers, format_value, print_json, print_table
from fedgame_edge.outputs.text_formatting import format_count
from fedgame_edge.util.errors import InputError

if TYPE_CHECKING:
    from fedgame_coordinator.schema import FleetStatus, StationStatus
    from fedgame_edge.schema.enrollment import Broker
GC_THRESHOLD = 1_000_000  # allocations; at the default, collections take a third of the time to load a large fleet
MAX_INDENTED_STATIONS = 1000  # indented JSON is several times slower to encode
HEADINGS = ("station", "state", "release", "last heard", "rounds", "days", "gain", "learns from", "notes")

BrokerUrls = Annotated[
    list[str] | None,
    Option(metavar="URL", help="Uses an external broker: mqtts://… or wss://…. Repeat for a cluster."),
]
BrokerCa = Annotated[Path | None, Option(metavar="FILE", help="The external broker's private CA.")]
BrokerLogin = Annotated[Path | None, Option(metavar="FILE", help="Has the broker's USERNAME:PASSWORD.")]
BrokerAlpn = Annotated[str, Option(metavar="NAME", help="The ALPN protocol for the broker's TLS handshake.")]
BrokerRate = Annotated[float, Option(metavar="N", help="Publishes at most N messages a second; 0 for no limit.")]
BrokerIdAsUser = Annotated[
    bool, Option("--broker-id-as-user", help="A client without a login uses its client id as its user name.")
]
Mqtt5 = Annotated[bool, Option("--mqtt5", help="Uses MQTT 5 instead of 3.1.1 with the external broker.")]


def init_fleet(
    host: Annotated[str | None, Option(metavar="NAME", help="This machine's public name. Enables TLS.")] = None,
    listen: Annotated[str | None, Option(metavar="ADDRESS", help="Listens only on this address.")] = None,
    port: Annotated[int | None, Option(min=1, max=65535, help="The broker port: 8883, or 1884 without --host.")] = None,
    enrol_port: Annotated[int, Option(min=1, max=65535, help="The enrollment port.")] = 8884,
    interval: Interval = None,
    recipe: models.RecipeOption = models.RecipeName.edge,
    model: models.ModelFile = None,
    broker: BrokerUrls = None,
    broker_ca: BrokerCa = None,
    broker_login: BrokerLogin = None,
    broker_alpn: BrokerAlpn = "",
    broker_rate: BrokerRate = 0,
    broker_id_as_user: BrokerIdAsUser = False,
    mqtt5: Mqtt5 = False,
    state: FleetState = COORDINATOR_STATE,
) -> None:
    """Create a fleet: its certificate authority and its broker's configuration.

    Example: fedgame-edge coordinator init --host fleet.example.org
    """
    from fedgame_coordinator.service.fleet_setup import create_fleet

    external_broker = _parse_broker(broker, mqtt5, broker_ca, broker_login, broker_alpn, broker_rate, broker_id_as_user)
    package = models.choose_fleet_package(model, recipe, interval)
    store = create_fleet(
        state, package, host=host, listen=listen, broker=external_broker, broker_port=port, enrollment_port=enrol_port
    )
    reachability = "It stays on this machine."
    if host:
        reachability = f"Stations must reach {store.get_settings().broker} and port {enrol_port}."
    print(f"Made fleet {store.fleet_id} in {state}. {reachability}")
    models.print_opt_in_notice(package)


def serve_fleet(
    method: Annotated[str, Option(help="game, fedavg, fedprox, pfedme, graphsage, gat or MODULE:OBJECT.")] = "game",
    quorum: Annotated[float, Option(min=0, max=1, help="The share of active stations to wait for.")] = 0.8,
    deadline: Annotated[
        float, Option(min=0, max=43_200, help="Seconds after its first upload that a round closes.")
    ] = 20,
    device: DeviceOption = options.Device.auto,
    page: Annotated[
        str | None, Option(metavar="[HOST:]PORT", help="The fleet page: 127.0.0.1:8880, or `none`.")
    ] = None,
    page_certificate: Annotated[Path | None, Option(metavar="FILE", help="The page's PEM certificate and key.")] = None,
    broker: BrokerUrls = None,
    broker_ca: BrokerCa = None,
    broker_login: BrokerLogin = None,
    broker_alpn: BrokerAlpn = "",
    broker_rate: BrokerRate = 0,
    broker_id_as_user: BrokerIdAsUser = False,
    mqtt5: Mqtt5 = False,
    state: FleetState = COORDINATOR_STATE,
) -> None:
    """Run the rounds, enrollment and, unless an external one is used, the broker.

    Example: fedgame-edge coordinator serve
    """
    gc.set_threshold(GC_THRESHOLD)
    from fedgame_coordinator.aggregators.method_loader import load_method
    from fedgame_coordinator.rounds.core import RoundSettings
    from fedgame_coordinator.service.server import CoordinatorServer
    from fedgame_coordinator.util.torch_device import select_device
    from fedgame_coordinator.web.app import create_web_server

    gc.freeze()  # otherwise the collections at exit traverse the imported modules, which takes about a second
    load_method(method)
    stop = threading.Event()
    service = CoordinatorServer(state, RoundSettings(method, quorum, deadline), select_device(device), stop)
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stop.set())
    external_broker = _parse_broker(broker, mqtt5, broker_ca, broker_login, broker_alpn, broker_rate, broker_id_as_user)
    service.serve_forever(external_broker, create_web_server(state, page, page_certificate))


def renew_certificates(state: FleetState = COORDINATOR_STATE) -> None:
    """Renew the CA and broker certificates and the revocation list now. `serve` also does so before they expire.

    Example: fedgame-edge coordinator renew
    """
    from fedgame_coordinator.pki.authority import renew_root_certificate

    renew_root_certificate(options.open_fleet(state))
    print("Renewed. `serve` loads the new certificates at once, or when it next starts.")


def retire_keys(state: FleetState = COORDINATOR_STATE) -> None:
    """Replace the keys in broker/, and make stations reject all earlier ones. Use it if a key may be compromised.

    Example: fedgame-edge coordinator retire-keys
    """
    from fedgame_coordinator.pki import key_rotation

    store = options.open_fleet(state)
    retired_before_s = key_rotation.rotate_keys(store.database)
    print(
        f"Retired the keys from before {_format_utc(retired_before_s)}. `serve` creates new ones at once, or when it "
        "next starts.\nEach station rejects the old ones after its next exchange. `coordinator status` shows those "
        "that still trust them.\nMake a new backup now: an older one does not record the retirement."
    )
    if not store.get_settings().runs_broker:
        print(
            "Then give your broker the new files in broker/. If it has one of the fleet's server keys, "
            "no client connects to it until you do."
        )


def back_up_fleet(
    file: Annotated[Path, Argument(help="The file to write.")], state: FleetState = COORDINATOR_STATE
) -> None:
    """Write the fleet's state, including its keys, to one file. Safe while `serve` runs.

    Example: fedgame-edge coordinator backup fleet.backup
    """
    from fedgame_coordinator.service.backup import create_backup

    create_backup(options.open_fleet(state), file)
    print(f"Wrote {file}. It holds the fleet's private keys.")


def restore_fleet(
    file: Annotated[Path, Argument(help="From `backup`.")],
    revoked: Annotated[
        Path | None, Option(metavar="FILE", help="A newer broker/revoked.pem. Its stations stay revoked.")
    ] = None,
    state: FleetState = COORDINATOR_STATE,
) -> None:
    """Restore a backup. Stations with newer state resynchronize automatically.

    Example: fedgame-edge coordinator restore fleet.backup --revoked revoked.pem
    """
    from fedgame_coordinator.brokers import config_files
    from fedgame_coordinator.service.backup import restore_backup
    from fedgame_coordinator.storage.fleet_store import FleetStore

    restored = restore_backup(FleetStore(state), file, revoked)
    config_files.write_revocation_list(FleetStore(state))
    age = "made on" if restored.has_timestamp else "whose newest entry is dated"
    print(f"Restored {state} from a backup {age} {_format_utc(restored.created_s)}.")
    if restored.revoked_names:
        names = ", ".join(map(format_value, restored.revoked_names))
        print(f"These were revoked after the backup, and stay out: {names}.")
    print(
        f"A station that was revoked after {_format_utc(restored.revocations_until_s)} may take part again. If there "
        "is one, restore again with --revoked and the newest broker/revoked.pem, or revoke it again."
    )
    if restored.open_invite_count:
        print(
            f"The backup has {format_count(restored.open_invite_count, 'open invite')}. "
            "One that was used or withdrawn since then works again: see `coordinator status`."
        )


def _format_utc(time_s: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(time_s))


def _parse_broker(
    urls: list[str] | None, mqtt5: bool, ca: Path | None, login: Path | None, alpn: str, rate: float, id_as_user: bool
) -> "Broker | None":
    from fedgame_coordinator.service.fleet_setup import configure_external_broker

    if urls:
        return configure_external_broker(
            urls, mqtt5=mqtt5, authority=ca, login=login, alpn=alpn, messages_per_s=rate, id_as_username=id_as_user
        )
    if mqtt5 or ca or login or alpn or rate or id_as_user:
        raise InputError("--mqtt5 and the options that start with --broker- describe a broker named with --broker")
    return None


def print_status(as_json: Json = False, state: FleetState = COORDINATOR_STATE) -> None:
    """Show the cohorts, the stations' releases, pending changes, and each station.

    Example: fedgame-edge coordinator status --json
    """
    from fedgame_coordinator.monitoring.status import read_status

    report = read_status(options.open_fleet(state))
    if as_json:
        print_json(report, is_indented=len(report.stations) <= MAX_INDENTED_STATIONS)
        return
    _print_summary(report)
    print_table([HEADINGS, *map(_format_station, report.stations)])
    _print_next_steps(report)


def _print_summary(report: "FleetStatus") -> None:
    print(f"Fleet {report.fleet} on {report.broker}, release {report.release}")
    for cohort in report.cohorts:
        print(
            f"Model {cohort.model} ({cohort.recipe}, {cohort.interval_min:g} min): "
            f"{format_count(cohort.stations, 'station')}, round {cohort.round} at {format_value(cohort.last_round)}"
        )
    for release, count in report.releases.items():
        print(f"Release {format_value(release)}: {format_count(count, 'station')}")
    for change, count in report.pending.items():
        print(f"Pending for {format_count(count, 'station')}: {change}")


def _print_next_steps(report: "FleetStatus") -> None:
    from fedgame_coordinator.monitoring.problems import PROBLEMS

    if not report.stations:
        print("\nThe fleet has no stations yet. Invite one with `fedgame-edge coordinator invite NAME`.")
    problem_codes = {key for station in report.stations for key in station.problems}
    for key, problem in PROBLEMS.items():
        if key in problem_codes:
            print(f"\n{key}: {problem.description} {problem.remedy}")


def _format_station(station: "StationStatus") -> tuple[object, ...]:
    notes = [station.reason, *station.warnings, *station.notices, *station.pending]
    return (
        station.name,
        station.state,
        station.release,
        station.last_contact,
        station.rounds,
        station.evidence_days,
        format_optional_value(station.gain, "+z.1%"),
        format_peers(station.peers),
        "; ".join(note for note in notes if note),
    )
