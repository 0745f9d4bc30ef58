"""The commands that run a whole fleet on this machine: `demo` and `simulate`."""

import datetime
import signal
import sys
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fedgame_cli import options
from fedgame_cli.commands import research_options
from fedgame_cli.commands.coordinator.models import ModelFile, RecipeName, RecipeOption, choose_fleet_package
from fedgame_cli.commands.station.site import parse_capacity_change, parse_limit_kw
from fedgame_cli.output import format_optional_value, format_peers, format_value, print_json, print_table, show_progress
from fedgame_edge.util.errors import InputError

if TYPE_CHECKING:
    from fedgame_coordinator.schema import SiteResult
    from fedgame_coordinator.simulation.scenario import BacktestSetup
    from fedgame_edge.ingest.meter_file import MeterFile
    from fedgame_edge.model.site_parameters import SiteParameters
    from fedgame_edge.timeseries.calendar import Calendar
    from fedgame_edge.timeseries.load_series import LoadSeries
    from fedgame_edge.timeseries.signal_series import Signal

PAPER_HORIZON = 12  # the paper's recipe builds a network for a fixed horizon


def run_demo_fleet(
    data: Annotated[Path | None, Option(metavar="FILE", help="Uses this meter file's sites instead.")] = None,
    broker: Annotated[str, Option(help="embedded, mosquitto (local, with TLS), or a URL.")] = "embedded",
    rounds: Annotated[int, Option(min=1, max=100, help="The number of rounds.")] = 12,
    watch: Annotated[bool, Option("--watch", help="Serves the fleet page, and runs until Ctrl-C.")] = False,
    interval: options.Interval = None,
    timezone: options.Timezone = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Run a broker, a coordinator and a few stations on this machine, over real MQTT.

    Example: fedgame-edge demo
    """
    from fedgame_coordinator.simulation.demo import GARAGES, find_free_ports, run_demo, simulate_garages
    from fedgame_edge.timeseries.calendar import Calendar

    if data:
        meter_file = options.read_meter_file(data, options.build_read_options(timezone))
        loads = meter_file.to_fleet_series(options.parse_interval(interval) if interval else meter_file.interval_s)
        calendar = meter_file.calendar
        price = None
    else:
        loads, price = simulate_garages(seed, options.parse_interval(interval or "15min"), time.time())
        calendar = Calendar()
    page = f"127.0.0.1:{find_free_ports(1)[0]}" if watch else "none"
    if watch:
        print(f"The fleet page will be at http://{page}/", file=sys.stderr)
    with ExitStack() as fleet:
        with show_progress(f"{rounds} rounds of {len(loads)} stations", rounds) as advance:
            results = fleet.enter_context(run_demo(loads, calendar, broker, rounds, advance, page, price))
        if as_json:
            print_json(results)
        else:
            _print_sites(results)
            if price:
                followers = ", ".join(name for name, garage in GARAGES.items() if garage.follows_price)
                print(f"All sites were given one price. {followers} follow it, which the coordinator was not told.")
        if watch:
            print(f"Serving http://{page}/ until Ctrl-C.", file=sys.stderr, flush=True)
            sys.stdout.flush()
            with suppress(KeyboardInterrupt):
                signal.pause()


def _print_sites(results: list["SiteResult"]) -> None:
    rows = [
        (
            site.name,
            f"{site.mean_kw:.1f}",
            format_optional_value(site.base_error, ".4f"),
            format_optional_value(site.error, ".4f"),
            format_optional_value(site.trust),
            f"{site.payload_bytes // site.rounds:,}",
            f"{site.link_bytes:,}",
            format_peers(site.peers),
        )
        for site in results
    ]
    print_table([("site", "mean kW", "base error", "its error", "trust", "B/round", "B in all", "learned from"), *rows])
    print("\nError is the quantile score 24 hours ahead over the mean absolute load, on last days that no station saw.")
    print(
        "Trust is the share of its personalized head that a site serves.\n"
        "B/round is payload, with any signal's past spread over the rounds; B in all includes TCP and TLS."
    )


def simulate_fleet(
    file: Annotated[Path, Argument(help="A meter file or a session export with the fleet's stations.")],
    out: Annotated[Path, Option(metavar="DIR", help="The output directory for the forecasts and the report.")],
    method: Annotated[
        str, Option(help="game, base, local, fedavg, fedprox, pfedme, graphsage, gat or MODULE:OBJECT.")
    ] = "game",
    compare: Annotated[
        list[str] | None,
        Option(metavar="METHODS", help="Other methods: a,b,c, or none. Default: base and local."),
    ] = None,
    recipe: RecipeOption = RecipeName.edge,
    model: ModelFile = None,
    interval: options.Interval = None,
    horizon: Annotated[int | None, Option(min=1, help="The horizon in intervals. Default: 48 hours.")] = None,
    test_days: Annotated[int, Option(min=1, help="The file's last days, on which forecasts are scored.")] = 28,
    origin_stride: Annotated[int | None, Option(min=1, help="Forecasts from every nth interval.")] = None,
    origin_time: Annotated[
        str | None, Option(metavar="HH:MM", help="Forecasts once a day, at this local time, such as 12:00.")
    ] = None,
    signal_files: Annotated[
        list[str] | None,
        Option("--signal", metavar="NAME=FILE", help="A series known in advance, such as a price. Up to four."),
    ] = None,
    signal_ahead: Annotated[
        int | None,
        Option(min=0, metavar="HOURS", help="How far ahead the signals are known. Default: tomorrow's from 13:00."),
    ] = None,
    daily_rounds: Annotated[
        bool, Option("--daily-rounds", help="Runs a round on each test day, as a live fleet does.")
    ] = False,
    above: Annotated[float | None, Option(metavar="KW", help="Adds this power's risk to risks.csv.")] = None,
    site_limit: Annotated[list[str] | None, Option(metavar="STATION=KW", help="A station's limit.")] = None,
    contract_limit: Annotated[
        list[str] | None,
        Option(metavar="[STATION=]KW", help="The contract limit of a station or, with no name, of all the others."),
    ] = None,
    exclude: Annotated[list[str] | None, Option(metavar="STATION", help="Omits this station.")] = None,
    capacity_change: Annotated[
        list[str] | None,
        Option(metavar="STATION=DATE=FACTOR", help="Declares a change in a station's capacity."),
    ] = None,
    history_days: Annotated[float | None, Option(min=0, help="Limits the history before the test days.")] = None,
    newcomer: Annotated[list[str] | None, Option(metavar="STATION", help="Limits --history-days to it.")] = None,
    until: Annotated[str | None, Option(metavar="DATE", help="Ignores the file from this date on.")] = None,
    country: options.Country = "",
    rounds: research_options.Rounds = None,
    local_steps: research_options.LocalSteps = None,
    learning_rate: research_options.LearningRate = None,
    min_upload_days: research_options.MinUploadDays = None,
    mu: research_options.Mu = None,
    gamma: research_options.Gamma = None,
    eta: research_options.Eta = None,
    assignments: research_options.Assignments = None,
    seed: options.Seed = 0,
    device: options.DeviceOption = options.Device.auto,
    workers: Annotated[
        int | None, Option(min=1, help="The number of worker processes. Default: one for each CPU, up to 8.")
    ] = None,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Runs the stations on the workers of this Dask scheduler.")
    ] = None,
    timezone: options.Timezone = None,
    unit: options.Unit = None,
    column: options.Columns = None,
    date_order: options.DateOrderOption = None,
    decimal: options.DecimalOption = None,
    duration_unit: options.DurationUnitOption = None,
    counts: options.CountsOption = None,
    series: options.SeriesOption = None,
    as_json: options.Json = False,
) -> None:
    """Backtest a fleet, with the same code and messages as a live one.

    Example: fedgame-edge simulate fleet.csv --out results
    """
    from fedgame_coordinator.simulation.runner import run_backtest
    from fedgame_coordinator.simulation.scenario import PUBLICATION_HOUR, STANDALONE_METHODS, BacktestSetup, Scenario
    from fedgame_coordinator.util.torch_device import select_device
    from fedgame_edge.model.forecast import parse_power_kw

    power_kw = None if above is None else parse_power_kw(above)
    plan = research_options.build_training_config(local_steps, learning_rate)
    overrides = research_options.parse_method_overrides(assignments, mu=mu, gamma=gamma, eta=eta)
    file_format = unit, column, date_order, decimal, duration_unit, counts, series
    meter_file = options.read_meter_file(file, options.build_read_options(timezone, *file_format))
    if recipe is RecipeName.paper:
        horizon = horizon or PAPER_HORIZON
    package = choose_fleet_package(model, recipe, interval, meter_file.interval_s, horizon or 0, seed)
    loads = _truncate_loads(meter_file, package.manifest.interval_s, until)
    calendar = _build_calendar(meter_file, loads, country)
    scenario = Scenario(
        method=method,
        method_overrides=overrides,
        policy=research_options.build_round_policy(rounds, min_upload_days),
        plan=plan,
        horizon=horizon,
        test_days=test_days,
        origin_stride=origin_stride,
        origin_time=_parse_time_of_day(origin_time) if origin_time else None,
        history_days=history_days,
        newcomers=tuple(newcomer or ()),
        excluded=tuple(exclude or ()),
        seed=seed,
        site_parameters=_parse_site_declarations(
            list(loads), site_limit or [], contract_limit or [], capacity_change or [], calendar.zone
        ),
        signals=_read_signals(signal_files or [], calendar.zone),
        signal_hours_ahead=signal_ahead,
        daily_rounds=daily_rounds,
        sessions=meter_file.to_fleet_sessions(),
        limits=meter_file.to_fleet_limits(),
    )
    finer_loads = _get_finer_loads(meter_file, package.manifest.interval_s)
    compared = [name.strip() for names in compare or () for name in names.split(",") if name.strip() != "none"]
    # A model that is not pretrained has no useful `base` forecast to compare with.
    if (
        not compare
        and package.manifest.pretrained
        and method not in STANDALONE_METHODS
        and len(loads.keys() - scenario.excluded) > 1
    ):
        compared = list(STANDALONE_METHODS)
    setup = BacktestSetup(loads, calendar, package, scenario, finer_loads)
    availability = f"{signal_ahead} hours ahead"
    if signal_ahead is None:
        availability = f"for today, and for tomorrow from {PUBLICATION_HOUR}:00 local time"
    for backtest_signal in scenario.signals:
        print(f"Each forecast knows the signal {backtest_signal.name} {availability}.", file=sys.stderr)
    _warn_rejected_signals(setup)
    research_options.warn_about_short_histories(setup, [method, *compared])
    with redirect_stdout(sys.stderr):  # a user's aggregator may print, which would corrupt --json
        research_options.warn_about_unused_overrides(setup)
        report = run_backtest(
            setup,
            compared,
            out,
            device=select_device(device),
            show_progress=show_progress,
            power_kw=power_kw,
            worker_count=workers,
            cluster=cluster,
        )
    if as_json:
        print_json(report)
    else:
        _print_scores(report)
        print("", *map(format_value, report["summary"]), sep="\n")
        print(f"See {out / 'report.html'}")


def _truncate_loads(meter_file: "MeterFile", interval_s: int, until: str | None) -> dict[str, "LoadSeries"]:
    from fedgame_edge.util.time_parsing import parse_iso_time

    loads = meter_file.to_fleet_series(interval_s)
    if not until:
        return loads
    grid = next(iter(loads.values()))
    end_s = min(grid.end_s, int(parse_iso_time(until, meter_file.calendar.zone).timestamp()))
    if end_s <= grid.start_s:
        raise InputError(f"--until {until} is before the file's first row")
    return {name: load.slice_by_time(load.start_s, end_s) for name, load in loads.items()}


def _get_finer_loads(meter_file: "MeterFile", interval_s: int) -> dict[str, "LoadSeries"] | None:
    """Return the load at the file's interval (at least one slot) if that divides `interval_s`, else None.

    Otherwise a row could span an origin, and leak future load into the forecast.
    """
    from fedgame_edge.timeseries.resampling import SLOT_S

    step_s = max(SLOT_S, meter_file.interval_s)
    if step_s >= interval_s or interval_s % step_s or step_s % SLOT_S:
        return None
    return meter_file.to_fleet_series(step_s)


def _build_calendar(meter_file: "MeterFile", loads: dict[str, "LoadSeries"], country: str) -> "Calendar":
    from fedgame_edge.timeseries.calendar import Calendar, list_holidays

    grid = next(iter(loads.values()))
    years = range(time.gmtime(grid.start_s).tm_year, time.gmtime(grid.end_s).tm_year + 2)
    return Calendar(meter_file.calendar.zone, tuple(list_holidays(country, years)))


def _read_signals(texts: list[str], zone: datetime.tzinfo) -> tuple["Signal", ...]:
    """Read each NAME=FILE. Times without an offset are in `zone`, the load's time zone."""
    from fedgame_cli.file_reading import load_signal_file
    from fedgame_edge.ingest.tabular.read_options import ReadOptions

    signals = []
    for text in texts:
        name, _, path = text.partition("=")
        if not path:
            raise InputError(f"--signal takes NAME=FILE, got {text!r}")
        signals.append(load_signal_file(Path(path), name, ReadOptions(timezone=str(zone))).signal)
    return tuple(signals)


def _warn_rejected_signals(setup: "BacktestSetup") -> None:
    stations = (name for name in setup.loads if name not in setup.scenario.excluded)
    rejected = (channel for station in stations for channel in setup.find_rejected_channels(station))
    for name, station_count in Counter(setup.scenario.signals[channel].name for channel in rejected).items():
        print(f"warning: {name} isolates a few hours, so {station_count} stations do not use it", file=sys.stderr)


def _parse_time_of_day(text: str) -> datetime.time:
    try:
        return datetime.time(*time.strptime(text, "%H:%M")[3:5])
    except ValueError:
        raise InputError(f"--origin-time takes a time of day, such as 12:00, got {text!r}") from None


def _parse_site_declarations(
    names: list[str], limits: list[str], contract_limits: list[str], changes: list[str], zone: datetime.tzinfo
) -> dict[str, "SiteParameters"]:
    """Split each option from the right, because a station name may contain `=`."""
    from fedgame_edge.model.site_parameters import SiteParameters, add_capacity_change

    parameters: dict[str, SiteParameters] = defaultdict(SiteParameters)
    for text in limits:
        if "=" not in text:
            raise InputError(f"--site-limit takes STATION=KW, got {text!r}")
        name, limit = text.rsplit("=", 1)
        parameters[name] = replace(parameters[name], limit_kw=parse_limit_kw(limit))
    for text in sorted(contract_limits, key=lambda text: "=" in text):  # a station's own limit overrides the default
        station, separator, limit = text.rpartition("=")
        for name in [station] if separator else names:
            parameters[name] = replace(parameters[name], contract_limit_kw=parse_limit_kw(limit, "contract limit"))
    for text in changes:
        if text.count("=") < 2:
            raise InputError(f"--capacity-change takes STATION=DATE=FACTOR, got {text!r}")
        name = text.rsplit("=", 2)[0]
        since, factor = parse_capacity_change(text[len(name) + 1 :])
        declared = add_capacity_change(list(parameters[name].capacity_changes), since, factor, zone)
        parameters[name] = replace(parameters[name], capacity_changes=tuple(declared))
    return dict(parameters)


def _print_scores(report: dict[str, Any]) -> None:
    rows: list[tuple[str | None, ...]] = [("method", "scaled QS", "within P10 to P90", "QS, kW")]
    for name, result in {report["method"]: report, **report["compared"]}.items():
        scores = result["scores"] or {}
        scaled_qs = format_optional_value(scores.get("scaled_qs"), ".4f")
        rows.append(
            (
                name,
                scaled_qs,
                format_optional_value(scores.get("icp")),
                format_optional_value(scores.get("qs_kw"), ".3f"),
            )
        )
    print_table(rows)
