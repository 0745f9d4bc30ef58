"""Stores the forecasts that sites share, and reads them for the totals of the fleet and of each group.

Each sharing station has one row. It holds only the latest forecast, until that forecast's last hour ends.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from datetime import UTC, tzinfo

import numpy as np

from fedgame_coordinator.rounds.signal_sync import CLOCK_TOLERANCE_HOURS
from fedgame_coordinator.schema import WHOLE_FLEET, RosterEntry, RoundState, SignalCatalog
from fedgame_coordinator.storage.record_views import create_view_decoder
from fedgame_coordinator.totals.accumulator import TotalAccumulator
from fedgame_coordinator.totals.schema import Total
from fedgame_coordinator.totals.site_forecasts import FORECAST_DTYPE, MissingForecast, ReceivedForecast, SiteForecasts
from fedgame_edge.schema.reports import BROKEN_METER_CODES
from fedgame_edge.schema.signals import ExchangeTime
from fedgame_edge.signals.sync_schedule import compute_forecast_due_s
from fedgame_edge.timeseries.calendar import find_zone
from fedgame_edge.timeseries.signal_series import HOUR_S
from fedgame_edge.util.sqlite import Database

_ROW_BATCH_SIZE = 2000  # bounds the memory, and keeps database locks short
# A station that is not on the roster is ignored.
_INSERT_STATION = (
    "INSERT OR IGNORE INTO forecasts (station_id, group_name) SELECT station_id, ? FROM roster WHERE station_id = ?"
)
# A delayed forecast never replaces a newer one.
_UPDATE_FORECAST = """
    UPDATE forecasts SET received_s = ?1, hour = ?2, end_hour = ?3, has_wrong_clock = 0, value = ?4
    WHERE station_id = ?5 AND hour <= ?2
"""
_ERASE_FORECASTS = """
    UPDATE forecasts SET received_s = 0, hour = 0, end_hour = 0, value = NULL
    WHERE end_hour BETWEEN 1 AND ? OR hour > ?
"""
_SELECT_FORECASTS = f"""
    SELECT station_id, name, group_name, received_s, hour, end_hour, has_wrong_clock, round_summaries.value,
        coalesce(forecasts.value, zeroblob({FORECAST_DTYPE.itemsize}))
    FROM forecasts JOIN roster USING (station_id) LEFT JOIN round_summaries USING (name)
    WHERE station_id > ?1 AND ?2 IN ('', group_name) ORDER BY station_id LIMIT {_ROW_BATCH_SIZE}
"""


class SharedForecastStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._decode_entry = create_view_decoder(database, RosterEntry)
        self._decode_summary = create_view_decoder(database, RoundState)

    def save_forecasts(self, forecasts: Mapping[str, ReceivedForecast | MissingForecast | None]) -> None:
        """`forecasts` is keyed by station id. None deletes the station's row."""
        with self._database.transaction() as connection:
            for station_id, forecast in forecasts.items():
                if forecast is None:
                    connection.execute("DELETE FROM forecasts WHERE station_id = ?", [station_id])
                    continue
                connection.execute(_INSERT_STATION, (forecast.group, station_id))
                if isinstance(forecast, ReceivedForecast):
                    row = forecast.received_s, forecast.hour, forecast.get_end_hour(), forecast.pack_record()
                    connection.execute(_UPDATE_FORECAST, (*row, station_id))
                elif forecast.has_wrong_clock:
                    connection.execute("UPDATE forecasts SET has_wrong_clock = 1 WHERE station_id = ?", [station_id])

    def prune_forecasts(self, now_s: float) -> None:
        """Erase expired forecasts, and future ones stored while the clock was ahead, which would block updates."""
        now_hour = int(now_s // HOUR_S)
        with self._database.transaction() as connection:
            connection.execute(_ERASE_FORECASTS, (now_hour, now_hour + CLOCK_TOLERANCE_HOURS))

    def compute_totals(
        self,
        now_s: float,
        interval_s: int = HOUR_S,
        group: str = WHOLE_FLEET,
        zone: tzinfo | None = None,
        *,
        with_groups: bool = True,
    ) -> list[Total]:
        """Return the total of `group`. With `with_groups`, that of the whole fleet is followed by each group's.

        Tomorrow is a day in `zone`. The default is that of the group's exchange time, or else of most of its invites.
        """
        exchange_times = (self._database.get_record("signals", SignalCatalog) or SignalCatalog()).exchange_times
        zones = defaultdict(lambda: zone) if zone else self._find_market_zones(exchange_times)
        accumulators = {group: TotalAccumulator(group or None, now_s, zones[group], interval_s)}
        for sites in self._iter_site_batches(group, exchange_times, now_s):
            accumulators[group].add_sites(sites)
            rows_by_group = defaultdict(list)
            for row, name in enumerate(sites.groups.tolist()):
                if with_groups and name != group:
                    rows_by_group[name].append(row)
            for name, rows in rows_by_group.items():
                if name not in accumulators:
                    accumulators[name] = TotalAccumulator(name, now_s, zones[name], interval_s)
                accumulators[name].add_sites(sites.select_rows(rows))
        return [accumulators[name].build_total() for name in sorted(accumulators)]

    def _find_market_zones(self, exchange_times: dict[str, ExchangeTime]) -> defaultdict[str, tzinfo]:
        names = {group: exchange_time.timezone for group, exchange_time in exchange_times.items()}
        if WHOLE_FLEET not in names:
            counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
            query = "SELECT group_name, roster.value FROM forecasts JOIN roster USING (station_id)"
            for group, entry in self._database.query(query):
                if timezone := self._decode_entry(entry).site.timezone:
                    for each in {group, WHOLE_FLEET}:
                        counts[each][timezone] += 1
            names = {group: max(sorted(counter), key=counter.__getitem__) for group, counter in counts.items()} | names
        zones: dict[str, tzinfo] = {group: find_zone(name) for group, name in names.items()}
        return defaultdict(lambda: zones.get(WHOLE_FLEET, UTC), zones)

    def _iter_site_batches(
        self, group: str, exchange_times: dict[str, ExchangeTime], now_s: float
    ) -> Iterator[SiteForecasts]:
        due_times_s = {
            name: compute_forecast_due_s(exchange_time, now_s) for name, exchange_time in exchange_times.items()
        }
        fleet_due_s = compute_forecast_due_s(exchange_times.get(WHOLE_FLEET), now_s)
        last_id = ""
        while rows := self._database.query(_SELECT_FORECASTS, last_id, group):
            ids, names, groups, received_s, hours, end_hours, wrong_clocks, summaries, records = zip(*rows, strict=True)
            last_id = ids[-1]
            warnings = (self._decode_summary(summary).warnings if summary else None for summary in summaries)
            if {len(record) for record in records} != {FORECAST_DTYPE.itemsize}:
                raise self._database.create_corruption_error(ValueError("a shared forecast has the wrong length"))
            yield SiteForecasts(
                names=np.array(names, object),
                groups=np.array(groups, object),
                received_s=np.array(received_s, np.float64),
                due_s=np.array([due_times_s.get(name, fleet_due_s) for name in groups]),
                hour=np.array(hours, np.int64),
                end_hour=np.array(end_hours, np.int64),
                has_wrong_clock=np.array(wrong_clocks, bool),
                has_broken_meter=np.array([not BROKEN_METER_CODES.isdisjoint(codes or ()) for codes in warnings]),
                records=np.frombuffer(b"".join(records), FORECAST_DTYPE),
            )
