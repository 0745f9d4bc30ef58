"""What a station reports through its API and as JSON. Field names are public API, and keys are public JSON."""

from datetime import datetime
from typing import Literal

from fedgame_edge.util.serialization import keyed_field, serializable

# For each warning code, whether it reveals information about load values. With privacy noise those are not uploaded.
# `silent_meter` does: whether a gap raises a warning depends on when the meter reported before.
WARNING_DEPENDS_ON_VALUES = {
    "no_load": False,
    "short_history": False,
    "stale_load": False,
    "silent_meter": True,
    "stuck_meter": True,
    "duplicate_meter": True,
    "implausible_reading": True,
    "wrong_unit": True,
    "wrong_clock": False,
    "unreadable_source": False,
    "biased_forecast": True,
    "outside_band": True,
    "missing_signal": False,
    "unused_signal": True,
    "site_limit_exceeded": True,
}
# With one of these, a forecast may rest on load that is missing or wrong.
BROKEN_METER_CODES = frozenset(
    {"no_load", "stale_load", "silent_meter", "stuck_meter", "duplicate_meter", "wrong_unit"}
)
# These resolve without action, and the station still counts as healthy.
INFORMATIONAL_CODES = frozenset({"short_history"})


@serializable("health_warning", frozen=True)
class HealthWarning:
    code: str = keyed_field("code")
    meter: str | None = keyed_field("meter")  # the meter or the source; None for the whole site
    cause: str = keyed_field("cause")
    remedy: str = keyed_field("remedy")

    @property
    def depends_on_values(self) -> bool:
        return WARNING_DEPENDS_ON_VALUES.get(self.code, True)

    def __str__(self) -> str:
        prefix = f"{self.meter}: " if self.meter else ""
        return f"{prefix}{self.cause} {self.remedy}"


@serializable("notice", frozen=True)
class Notice:
    """A consequence of the site's own choice. Unlike a warning, it is not a fault and is never uploaded."""

    code: str = keyed_field("code")
    cause: str = keyed_field("cause")
    remedy: str = keyed_field("remedy")

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


@serializable("source_status", frozen=True)
class SourceStatus:
    url: str = keyed_field("url")  # without its login and options
    from_coordinator: bool = keyed_field("from_coordinator")

    def __str__(self) -> str:
        return f"{self.url} (preset by the coordinator)" if self.from_coordinator else self.url


@serializable("signal_status", frozen=True)
class SignalStatus:
    name: str = keyed_field("name")
    supplier: str = keyed_field("supplier")  # "fleet", "group" and its name, or "site"; "site and …" if both supply it
    known_from: datetime | None = keyed_field("known_from")
    known_until: datetime | None = keyed_field("known_until")
    in_use: bool = keyed_field("in_use")


@serializable("status", frozen=True)
class Status:
    name: str | None = keyed_field("name")  # None until the station joins a fleet
    broker: str | None = keyed_field("broker")
    certificate_expires: datetime | None = keyed_field("certificate_expires")
    # server keys certified before this time are rejected
    server_keys_retired: datetime | None = keyed_field("server_keys_retired")
    timezone: str | None = keyed_field("timezone")
    country: str | None = keyed_field("country")  # whose public holidays apply: the site's own, or else the invite's
    profile: str = keyed_field("profile")
    sources: list[SourceStatus] = keyed_field("sources")
    # descriptions of presets other than sources
    preset_by_coordinator: list[str] = keyed_field("preset_by_coordinator")
    model: str = keyed_field("model")
    allows_operator_model: bool = keyed_field("allows_operator_model")
    declined_model: str | None = keyed_field("declined_model")
    interval_min: float = keyed_field("interval_min")
    site_limit_kw: float | None = keyed_field("site_limit_kw")
    contract_limit_kw: float | None = keyed_field("contract_limit_kw")
    capacity_changes: dict[str, float] = keyed_field("capacity_changes")  # the factor from each ISO time
    history_days: float = keyed_field("history_days")
    last_reading: datetime | None = keyed_field("last_reading")
    rounds: int = keyed_field("rounds")
    last_update: datetime | None = keyed_field("last_update")
    next_exchange: datetime | None = keyed_field("next_exchange")  # None unless the operator has set a time of day
    upload_waiting: bool = keyed_field("upload_waiting")
    trust: float = keyed_field("trust")  # the personalized head's weight in the forecast
    gain: float | None = keyed_field("gain")  # the relative reduction of the base model's error, on held-out load
    payload_bytes_up: int = keyed_field("payload_bytes_up")
    payload_bytes_down: int = keyed_field("payload_bytes_down")
    link_bytes_this_month: int = keyed_field("link_bytes_this_month")
    monthly_byte_budget: int = keyed_field("monthly_byte_budget")
    privacy_epsilon: float | None = keyed_field("privacy_epsilon")
    privacy_delta: float | None = keyed_field("privacy_delta")
    privacy_max_epsilon: float | None = keyed_field("privacy_max_epsilon")  # None without noise
    privacy_uploads_left: int | None = keyed_field("privacy_uploads_left")
    signals: list[SignalStatus] = keyed_field("signals")
    shares_forecast: bool = keyed_field("shares_forecast")
    # None unless the site shares its forecast, and the operator has set a forecast time
    next_forecast_call: datetime | None = keyed_field("next_forecast_call")
    problem: str | None = keyed_field("problem")
    problem_code: str | None = keyed_field("problem_code")  # the `code` of the error that `problem` describes
    warnings: list[HealthWarning] = keyed_field("warnings")
    notices: list[Notice] = keyed_field("notices")


@serializable("history_entry", frozen=True)
class HistoryEntry:
    id: int = keyed_field("id")
    kind: str = keyed_field("kind")  # "meter", "total", "import" or "erasure"
    name: str = keyed_field("name")
    start: datetime | None = keyed_field("start")  # None if none of its load is stored
    end: datetime | None = keyed_field("end")
    kwh: float | None = keyed_field("kwh")  # its total energy, including any that other entries override
    state: Literal["in use", "dropped", "replaced", "retired"] = keyed_field("state")
    stations: list[str] = keyed_field("stations")  # those that an imported file names
    timezone: str | None = keyed_field("timezone")  # in which an imported file's times were read
    skipped: dict[str, int] = keyed_field("skipped")  # rows or readings, by reason


@serializable("finding", frozen=True)
class CheckResult:
    check: str = keyed_field("check")
    passed: bool = keyed_field("passed")
    detail: str = keyed_field("detail")
    advice: str = keyed_field("advice", default="")
    code: str | None = keyed_field("code", default=None)  # of the warning or the notice, if it is one
