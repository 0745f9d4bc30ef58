"""A station's settings, from its installer and from its fleet."""

import time
from typing import Annotated

from fedgame_edge.schema.messages import Offer
from fedgame_edge.util.errors import FedgameError
from fedgame_edge.util.serialization import Bounds, keyed_field, serializable

DEFAULT_COARSENESS = 1.15  # keeps a round under 2 kB
_FORMER_RETENTION_DAYS = (400, 800, 1500)
DEFAULT_MAX_EPSILON = 10.0
EPSILON_BOUNDS = Bounds(0.01, 1e9)


@serializable("profile", frozen=True)
class Profile:
    description: str = keyed_field("description", default="")
    threads: Annotated[int, Bounds(1, 64)] = keyed_field("threads", default=1)
    memory_mb: Annotated[int, Bounds(120, 10**6)] = keyed_field("memory_mb", default=200)
    training_cpu_s: Annotated[float, Bounds(0.01, 3600)] = keyed_field("training_cpu_s", default=60)
    training_origins: Annotated[int, Bounds(64, 20_000)] = keyed_field("training_origins", default=1536)
    # None keeps all load
    retention_days: Annotated[int, Bounds(60, 36_500)] | None = keyed_field("retention_days", default=None)
    flush_interval_s: Annotated[float, Bounds(0.05, 3600)] = keyed_field("flush_interval_s", default=60)
    coarseness: Annotated[float, Bounds(0.05, 3)] = keyed_field("coarseness", default=DEFAULT_COARSENESS)
    monthly_bytes: Annotated[int, Bounds(50_000, 10**12)] = keyed_field("monthly_bytes", default=5_000_000)
    quick_rounds: Annotated[int, Bounds(0, 100)] = keyed_field("quick_rounds", default=20)
    linger_s: Annotated[float, Bounds(0, 86_400)] = keyed_field("linger_s", default=120)
    answer_timeout_s: Annotated[float, Bounds(0.5, 3600)] = keyed_field("answer_timeout_s", default=60)
    longest_retry_s: Annotated[float, Bounds(0.5, 86_400)] = keyed_field("longest_retry_s", default=6 * 3600)
    max_meter_days: Annotated[int, Bounds(100, 10**9)] | None = keyed_field("max_meter_days", default=None)

    def get_retention_days(self) -> int | None:
        """Return the retention that the user has set. Earlier releases stored one from the hardware profile."""
        is_former_default = self.max_meter_days is None and self.retention_days in _FORMER_RETENTION_DAYS
        return None if is_former_default else self.retention_days


@serializable("privacy", frozen=True)
class Privacy:
    noise_multiplier: Annotated[float, Bounds(1e-3, 100)] = keyed_field("noise_multiplier")
    clip: Annotated[float, Bounds(1e-6, 10)] = keyed_field("clip", default=0.002)

    @property
    def rho(self) -> float:
        return 2 / self.noise_multiplier**2


@serializable("capacity_change", frozen=True)
class CapacityChange:
    """From `from_s`, the site's load is `factor` times its load under the previous capacity."""

    from_s: int = keyed_field("from_s")
    factor: Annotated[float, Bounds(0.01, 100)] = keyed_field("factor")


@serializable("settings", frozen=True)
class Settings:
    timezone: str = keyed_field("timezone", default="")
    fleet: str = keyed_field("fleet", default="")  # the id of the fleet whose presets were applied
    holidays: list[int] = keyed_field("holidays", default_factory=list)  # from the coordinator, for a few years
    interval_s: int = keyed_field("interval_s", default=900)
    # empty before a join; the station then runs the bundled package
    package: bytes = keyed_field("package", default=b"")
    profile: Profile | None = keyed_field("profile", default=None)
    own_profiles: list[str] = keyed_field("own_profiles", default_factory=list)  # the names or paths that the site gave
    privacy: Privacy | None = keyed_field("privacy", default=None)
    privacy_lost: bool = keyed_field("privacy_lost", default=False)
    max_epsilon: Annotated[float, EPSILON_BOUNDS] = keyed_field("max_epsilon", default=DEFAULT_MAX_EPSILON)
    # the id of the fleet whose operator may receive the forecast
    shares_with: str = keyed_field("shares_with", default="")
    # the same for the forecast's details, which a consent from before release 0.3.0 does not cover
    shares_details_with: str = keyed_field("shares_details_with", default="")
    # remembers such a consent while a repair or a restore has cleared `shares_with`
    had_mean_only_consent: bool = keyed_field("had_mean_only_consent", default=False)
    # a URL for each name
    signal_sources: dict[str, str] = keyed_field("signal_sources", default_factory=dict, repr=False)
    allow_whole_model: bool = keyed_field("allow_whole_model", default=False)
    # the id of the fleet whose operator's packages the site allows
    runs_models_of: str = keyed_field("runs_models_of", default="")
    sources: list[str] = keyed_field("sources", default_factory=list, repr=False)  # URLs, which may contain passwords
    # whether the coordinator set `sources`; None if stored by release 0.1.0
    sources_are_preset: bool | None = keyed_field("sources_are_preset", default=None)
    publish: str = keyed_field("publish", default="", repr=False)
    http: str = keyed_field("http", default="")
    output_id: str = keyed_field("output_id", default="")  # identifies the station in its output topics and sensors
    site_limit_kw: float | None = keyed_field("site_limit_kw", default=None)
    capacity_changes: list[CapacityChange] = keyed_field("capacity_changes", default_factory=list)  # in order of time
    country: str = keyed_field("country", default="")  # the site's own
    invited_country: str = keyed_field("invited_country", default="")
    # of `effective_country`, packed, for all supported years
    country_holidays: bytes = keyed_field("country_holidays", default=b"", repr=False)
    contract_limit_kw: float | None = keyed_field("contract_limit_kw", default=None)

    @property
    def effective_country(self) -> str:
        return self.country or self.invited_country


@serializable("link_record")
class LinkRecord:
    month: str = keyed_field("month", default="")
    month_bytes: int = keyed_field("month_bytes", default=0)  # at the network interface
    payload_bytes_up: int = keyed_field("payload_bytes_up", default=0)  # since the station joined
    payload_bytes_down: int = keyed_field("payload_bytes_down", default=0)
    last_update_s: float | None = keyed_field("last_update_s", default=None)
    problem: str = keyed_field("problem", default="")
    pending_offer: Offer | None = keyed_field("wanted", default=None)  # the package being downloaded
    refused_package: bytes = keyed_field("refused_package", default=b"")  # the SHA-256 of a package to skip
    refused_reason: str = keyed_field("refused_because", default="")
    problem_code: str = keyed_field("problem_code", default="")
    refused_code: str = keyed_field("refused_code", default="")

    def set_problem(self, error: FedgameError | None) -> None:
        self.problem, self.problem_code = (str(error), error.code) if error else ("", "")

    def add_wire_bytes(self, wire_bytes: int) -> int:
        """Add `wire_bytes` to the current UTC month's count, and return the new total."""
        if (month := time.strftime("%Y-%m", time.gmtime())) != self.month:
            self.month, self.month_bytes = month, 0
        self.month_bytes += wire_bytes
        return self.month_bytes
