"""The commands that set up, start and move a station: `run`, `join`, `leave`, `backup`, `restore`, `ocpp-relay`."""

import os
import sys
from contextlib import closing
from pathlib import Path
from signal import SIG_BLOCK, SIGTERM, pthread_sigmask
from typing import Annotated

import typer
from typer import Argument, Option

import fedgame_edge
from fedgame_cli.commands.station.signals import SignalSources, parse_signal_sources
from fedgame_cli.commands.station.site import CapacityChanges, CapacityOptions, ContractLimit, SiteCountry, SiteLimit
from fedgame_cli.options import STATION_STATE, State, Timezone, parse_interval
from fedgame_cli.output import format_command, format_value
from fedgame_edge.util.errors import InputError, TimezoneNeededError

UNIT_DIRECTORY = Path("/etc/systemd/system")
TIMEZONE_PROMPT = "The site's time zone, such as Europe/London"

Profiles = Annotated[list[str] | None, Option(metavar="NAME", help="A shipped profile, or a TOML file.")]
Sources = Annotated[list[str] | None, Option(metavar="URL", help="A live meter; repeatable. `none` clears.")]
Publish = Annotated[str | None, Option(metavar="URL", help="The site's broker, for forecasts; or `none`.")]
Http = Annotated[str | None, Option(metavar="[HOST:]PORT", help="Serves the forecast and a page; or `none`.")]
InstallService = Annotated[bool, Option("--install-service", help="Installs and starts a systemd service.")]
UnitDirectory = Annotated[Path, Option(metavar="DIR", help="The directory for the systemd unit.")]


def run_station(
    timezone: Timezone = None,
    source: Sources = None,
    signal: SignalSources = None,
    http: Http = None,
    publish: Publish = None,
    interval: Annotated[str | None, Option(metavar="LENGTH", help="Standalone: 5, 15, 30 or 60min.")] = None,
    profile: Profiles = None,
    country: SiteCountry = None,
    site_limit: SiteLimit = None,
    contract_limit: ContractLimit = None,
    capacity_change: CapacityChanges = None,
    install_service: InstallService = False,
    unit_dir: UnitDirectory = UNIT_DIRECTORY,
    state: State = STATION_STATE,
) -> None:
    """Read the meters, train and serve forecasts: standalone, or in the fleet that this station has joined.

    Example: fedgame-edge run --timezone Europe/Oslo --source file:/var/log/meter.csv --http 8080
    """
    capacity_options = CapacityOptions.parse_options(site_limit, contract_limit, capacity_change)
    with fedgame_edge.Station(state) as station:
        if not timezone and sys.stdin.isatty() and not station.timezone:
            timezone = typer.prompt(TIMEZONE_PROMPT)
        station.configure(
            timezone=timezone,
            profile=profile or (),
            sources=_parse_source_urls(source),
            publish=_parse_clearable_option(publish),
            http=_parse_clearable_option(http),
            signals=parse_signal_sources(signal),
            country=country,
            interval_min=parse_interval(interval) // 60 if interval else None,
        )
        capacity_options.apply_to_station(station)
        if not station.timezone:
            print("This station has no time zone, so it uses UTC days: give --timezone.", file=sys.stderr)
    if install_service:
        _install_service(state, unit_dir)
    else:
        _exec_station_process(state, None)


def join_fleet(
    invite: Annotated[str | None, Argument(envvar="FEDGAME_INVITE", help="From `coordinator invite`.")] = None,
    invite_file: Annotated[Path | None, Option(metavar="FILE", help="Reads the invite from a file.")] = None,
    timezone: Timezone = None,
    profile: Profiles = None,
    source: Sources = None,
    publish: Publish = None,
    http: Http = None,
    signal: SignalSources = None,
    share_forecast: Annotated[
        bool | None,
        Option(
            "--share-forecast/--no-share-forecast",
            help="Sends the operator the forecast, its spread, the contract limit's risk and the deferrable energy.",
        ),
    ] = None,
    once: Annotated[bool, Option("--once", help="Runs one exchange and exits.")] = False,
    rounds: Annotated[int | None, Option(min=1, help="Runs this many exchanges and exits.")] = None,
    noise: Annotated[
        float | None, Option(min=0, help="Adds this multiple of --clip as noise to uploads; 0 disables it.")
    ] = None,
    clip: Annotated[
        float | None, Option(help="With --noise: the maximum norm of one upload's delta. Initially 0.002.")
    ] = None,
    max_epsilon: Annotated[
        float | None, Option(help="With --noise: uploads stop before epsilon exceeds this. Initially 10.")
    ] = None,
    allow_operator_model: Annotated[
        bool | None,
        Option(
            "--allow-operator-model/--released-models-only",
            help="Accepts models that are in no release. Such a model can reveal the load to the operator.",
        ),
    ] = None,
    allow_whole_model: Annotated[
        bool | None,
        Option("--allow-whole-model/--top-layers-only", help="Allows uploading all of a model's weights."),
    ] = None,
    country: SiteCountry = None,
    site_limit: SiteLimit = None,
    contract_limit: ContractLimit = None,
    capacity_change: CapacityChanges = None,
    install_service: InstallService = False,
    unit_dir: UnitDirectory = UNIT_DIRECTORY,
    state: State = STATION_STATE,
) -> None:
    """Enroll this gateway in a fleet and run it. Without an invite, resume the existing membership.

    Example: fedgame-edge join fleet.example.org:8884/mfrggzdf...
    """
    if sum((once, rounds is not None, install_service)) > 1:
        raise InputError("give at most one of --once, --rounds and --install-service")
    if invite_file:
        invite = invite_file.read_text("utf-8-sig", errors="replace")
    privacy = _parse_privacy(noise, clip, state)
    capacity_options = CapacityOptions.parse_options(site_limit, contract_limit, capacity_change)
    with fedgame_edge.Station(state) as station:

        def enroll_station(zone: str | None) -> None:
            station.join(
                invite,
                timezone=zone,
                profile=profile or (),
                privacy=privacy,
                max_epsilon=max_epsilon,
                allow_operator_model=allow_operator_model,
                allow_whole_model=allow_whole_model,
                sources=_parse_source_urls(source),
                publish=_parse_clearable_option(publish),
                http=_parse_clearable_option(http),
                signals=parse_signal_sources(signal),
                country=country,
                share_forecast=share_forecast,
            )

        try:
            enroll_station(timezone)
        except TimezoneNeededError:
            if not sys.stdin.isatty():
                raise
            enroll_station(typer.prompt(TIMEZONE_PROMPT))
        capacity_options.apply_to_station(station)
    if install_service:
        _install_service(state, unit_dir)
    else:
        _exec_station_process(state, 1 if once else rounds)


def leave_fleet(
    force: Annotated[bool, Option("--force", help="Leaves without notifying the coordinator.")] = False,
    state: State = STATION_STATE,
) -> None:
    """Leave the fleet. The coordinator deletes what it has stored about this station.

    Example: fedgame-edge leave
    """
    with fedgame_edge.Station(state) as station:
        station.leave(force=force)
    print("Left the fleet. The history and the forecaster stay on this gateway: `run` continues to use them.")


def _parse_privacy(noise: float | None, clip: float | None, state: Path) -> "fedgame_edge.Privacy | bool | None":
    """Return the `privacy` argument of `Station.join`. If `clip` is None, keep the station's stored value."""
    from fedgame_edge.service.repair import repair_existing_state
    from fedgame_edge.storage.state_directory import StateDirectory

    if not noise:
        if clip is not None:
            raise InputError("--clip applies only to uploads with noise, so it needs a --noise above 0")
        return None if noise is None else False
    if clip is None:
        with closing((state_directory := StateDirectory(state)).database):
            repair_existing_state(state_directory)
            clip = (state_directory.settings.read_settings().privacy or fedgame_edge.Privacy(noise)).clip
    return fedgame_edge.Privacy(noise, clip)


def _parse_source_urls(urls: list[str] | None) -> list[str] | None:
    return [url for url in urls if url != "none"] if urls else None


def _parse_clearable_option(text: str | None) -> str | None:
    return "" if text == "none" else text


def _install_service(state: Path, unit_directory: Path) -> None:
    from fedgame_edge.service import systemd_unit
    from fedgame_edge.storage.state_directory import StateDirectory

    is_started = systemd_unit.install_unit(state, StateDirectory(state).settings.get_profile(), unit_directory)
    when = "runs now, and" if is_started else "starts"
    print(f"Installed {unit_directory / systemd_unit.UNIT_NAME}. It {when} at every boot.")


def _exec_station_process(state: Path, rounds: int | None) -> None:
    """Replace the process image, which frees the setup's memory and removes secrets from the process list."""
    os.environ.pop("FEDGAME_INVITE", None)
    pthread_sigmask(SIG_BLOCK, {SIGTERM})  # exec resets the handler but keeps the mask, until `run_command`
    os.execv(sys.executable, [sys.executable, "-P", "-m", "fedgame_cli.station_process", str(state), str(rounds or "")])


def back_up_station(file: Annotated[Path, Argument(help="The output file.")], state: State = STATION_STATE) -> None:
    """Write this station's history, model, settings and key to one file. Safe while the station runs.

    Example: fedgame-edge backup site.backup
    """
    with fedgame_edge.Station(state) as station:
        station.backup(file)
    print(f"Wrote {file}. Keep it private: it holds the site's load, and any keys and passwords.")


def restore_station(file: Annotated[Path, Argument(help="From `backup`.")], state: State = STATION_STATE) -> None:
    """Restore a station from a backup on this gateway. No new invite is needed.

    Example: fedgame-edge restore site.backup
    """
    with fedgame_edge.Station(state) as station:
        restored = station.restore(file)
        status = station.status()
    print(f"Restored the backup of {format_value(restored.made_at)}, with {status.history_days:g} days of recent load.")
    if restored.replaced:
        print(f"The station that was here before is now in {restored.replaced}.")
    if restored.keeps_key:
        print(f"This gateway stays {format_value(status.name)} in its fleet, with the key that it got when it joined.")
    elif status.name:
        print(f"This is now {format_value(status.name)} in its fleet. Switch the old gateway's service off.")
        print("Do not run `leave` there: that would take this station out of the fleet too.")
    print(f"Start it with `{format_command(state, 'run')}`. Add `--install-service` to run it as a service.")


def run_ocpp_relay(
    back_office: Annotated[str, Argument(help="The back office's ws:// or wss:// URL, without a charger id.")],
    log: Annotated[Path, Option(metavar="FILE", help="The log file, which the station reads.")],
    listen: Annotated[str, Option(metavar="[HOST:]PORT", help="The address for chargers.")] = "127.0.0.1:9000",
    certificate: Annotated[Path | None, Option(metavar="FILE", help="PEM certificate and key for wss.")] = None,
    back_office_ca: Annotated[Path | None, Option(metavar="FILE", help="The back office's private CA.")] = None,
) -> None:
    """Forward OCPP traffic to the back office unchanged, and log its meter values.

    Example: fedgame-edge ocpp-relay wss://csms.example.org/ocpp --listen 192.168.1.2:9000 --log /var/log/ocpp.jsonl
    """
    import asyncio

    from fedgame_edge.ingest.ocpp.relay import Relay, create_charger_tls_context
    from fedgame_edge.storage.output_files import check_output_path
    from fedgame_edge.transport.tls import create_verifying_context
    from fedgame_edge.transport.url import parse_listen_address

    check_output_path(log)
    try:
        upstream_tls = create_verifying_context(back_office_ca) if back_office_ca else None
        tls = create_charger_tls_context(certificate) if certificate else None
    except OSError as error:
        raise InputError(f"cannot load --certificate or --back-office-ca: {error.strerror}") from error
    asyncio.run(Relay(back_office, log, upstream_tls).serve_forever(*parse_listen_address(listen), tls))
