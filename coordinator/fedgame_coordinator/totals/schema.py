"""The reported totals. Their keys are public JSON."""

from datetime import datetime

from fedgame_edge.util.serialization import keyed_field, serializable

SHARING_STATUSES = ("covered", "late", "missing", "broken_meter", "wrong_clock")  # the lists of names in `DayTotal`


@serializable("total_interval", frozen=True)
class TotalInterval:
    time: str = keyed_field("time")  # the interval's start, in ISO 8601
    mean_kw: float = keyed_field("mean_kw")
    stations: int = keyed_field("stations")  # whose forecast reaches this interval
    mean_age_s: int = keyed_field("mean_age_s")  # of their forecasts
    oldest_age_s: int = keyed_field("oldest_age_s")
    p10_kw: float = keyed_field("quantile_P10")
    p50_kw: float = keyed_field("quantile_P50")
    p90_kw: float = keyed_field("quantile_P90")
    mean_kwh: float = keyed_field("mean_kwh")


@serializable("site_risk", frozen=True)
class SiteRisk:
    """The risk that a site's peak demand exceeds its contract limit on one day."""

    name: str = keyed_field("name")
    group: str | None = keyed_field("group")
    contract_limit_kw: float = keyed_field("contract_limit_kw")
    chance: float = keyed_field("chance")  # from 0 to 1
    headroom_kw: float = keyed_field("headroom_kw")  # the limit minus the P90 of that peak
    age_s: int = keyed_field("age_s")  # of the site's forecast


@serializable("deferrable_hour", frozen=True)
class DeferrableHour:
    time: str = keyed_field("time")  # the hour's start, in ISO 8601
    deferrable_kwh: float = keyed_field("deferrable_kwh")  # the mean, at the hour's end


@serializable("deferrable_energy", frozen=True)
class DeferrableEnergy:
    """A stock, like a battery's charge: it adds up over sites, and not over hours."""

    stations: int = keyed_field("stations")
    peak: DeferrableHour = keyed_field("peak")
    hours: list[DeferrableHour] = keyed_field("hours")


@serializable("day_total", frozen=True)
class DayTotal:
    """One whole local day. Each sharing site is in exactly one of `covered`, `late` and `missing`."""

    date: str = keyed_field("date")
    timezone: str = keyed_field("timezone")
    interval_min: int = keyed_field("interval_min")
    mean_kwh: float = keyed_field("mean_kwh")
    p10_kwh: float = keyed_field("kwh_P10")
    p50_kwh: float = keyed_field("kwh_P50")
    p90_kwh: float = keyed_field("kwh_P90")
    covered: list[str] = keyed_field("covered")  # on time, with a forecast for the whole day
    late: list[str] = keyed_field("late")  # in the total, with an overdue forecast or one that ends too early
    missing: list[str] = keyed_field("missing")  # not in the total: they have no forecast
    broken_meter: list[str] = keyed_field("broken_meter")
    wrong_clock: list[str] = keyed_field("wrong_clock")  # their latest forecast was refused
    estimated_kwh: float = keyed_field("estimated_kwh")  # the part of `mean_kwh` past the ends of the late forecasts
    broken_meter_kwh: float = keyed_field("broken_meter_kwh")  # the part of `mean_kwh` from those sites
    mean_only_stations: int = keyed_field("mean_only_stations")  # in the total, with a spread estimated from their mean
    subhourly_stations: int = keyed_field("subhourly_stations")  # in the total, with values that vary within an hour
    contract_stations: int = keyed_field("contract_stations")  # that share a contract limit's risk for this day
    at_risk: list[SiteRisk] = keyed_field("at_risk")  # the worst first
    deferrable: DeferrableEnergy | None = keyed_field("deferrable")  # None if no site shares it
    intervals: list[TotalInterval] = keyed_field("intervals")  # the whole day, or empty if no site is in the total

    def count_sharing_stations(self) -> int:
        return len(self.covered) + len(self.late) + len(self.missing)

    def get_names_by_status(self) -> dict[str, list[str]]:
        return {status: getattr(self, status) for status in SHARING_STATUSES}

    def find_peak_interval(self) -> tuple[datetime, TotalInterval]:
        """Return the start of the interval with the highest mean, and that interval."""
        peak = max(self.intervals, key=lambda interval: interval.mean_kw)
        return datetime.fromisoformat(peak.time), peak


@serializable("total", frozen=True)
class Total:
    group: str | None = keyed_field("group")  # None for the whole fleet
    # from the current hour, in UTC. Each sums only the forecasts that reach it
    hours: list[TotalInterval] = keyed_field("hours")
    tomorrow: DayTotal = keyed_field("tomorrow")
