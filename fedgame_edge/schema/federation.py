"""The station's stored federation state: round progress, the last upload, and signal bookkeeping. No I/O.

Each signal has an input index in the head. Heads are comparable only if an index means the same in all of them:

1. The fleet's signals have the indices that the coordinator assigns.
2. A site's signal with the same name as one of those shares its index.
3. Any other gets the last free index, and keeps it until the fleet needs it. With no free index, it is unused.

Each new signal name comes with arbitrary past values, which can leak more about the same load. So the weights of only
`MAX_SHARED_NAMES_PER_YEAR` new names are uploaded. The others are trained locally until the rate limit allows them.
"""

from fedgame_edge.schema.messages import Upload
from fedgame_edge.schema.signals import FLEET_CHANNEL_COUNT, SIGNAL_CHANNEL_COUNT, SignalChannel, SignalPlan
from fedgame_edge.util.serialization import Vector, keyed_field, serializable


@serializable("exchange")
class UploadState:
    seq: int = keyed_field("seq", default=0)
    package: bytes = keyed_field("package", default=b"")
    sent_head: Vector | None = keyed_field("sent", default=None)  # as the coordinator decodes it
    is_confirmed: bool = keyed_field("confirmed", default=False)
    outbox: Upload | None = keyed_field("outbox", default=None)


@serializable("told_verdict")
class ReportedValidation:
    """The validation result of the served head, as uploads report it."""

    trust: float | None = keyed_field("trust", default=None)
    gain: float | None = keyed_field("gain", default=None)
    rate_limit_until_s: float = keyed_field("paid_until_s", default=0)  # each new result adds a week


@serializable("progress")
class RoundProgress:
    upload_state: UploadState = keyed_field("exchange", default_factory=UploadState)
    rounds: int = keyed_field("rounds", default=0)  # updates applied
    local_rounds: int = keyed_field("rounds_alone", default=0)
    trained_at_s: float | None = keyed_field("trained_at_s", default=None)
    trained_until_s: int = keyed_field("trained_until_s", default=0)
    quick_rounds_left: int = keyed_field("quick_left", default=0)
    quick_rounds_history_days: float = keyed_field("quick_evidence_days", default=-1)  # when they last started
    best_error: float = keyed_field("best_error", default=1.0)
    rounds_since_best: int = keyed_field("rounds_since_best", default=0)
    privacy_rho: float = keyed_field("privacy_rho", default=0.0)
    personal_head: Vector | None = keyed_field("personal", default=None)  # the last one received
    rejection_reason: str = keyed_field("refusal", default="")
    reported_validation: ReportedValidation = keyed_field("told", default_factory=ReportedValidation)


@serializable("reach", frozen=True)
class SignalCoverage:
    """The end of a fleet signal's stored values, and the time at which that end last advanced."""

    until_s: int = keyed_field("until_s")
    since_s: float = keyed_field("since_s")


@serializable("signal_state")
class SignalState:
    plan: SignalPlan = keyed_field("plan", default_factory=SignalPlan)  # the fleet's
    cursors: dict[str, bytes] = keyed_field("cursors", default_factory=dict)
    coverage: dict[str, SignalCoverage] = keyed_field("reaches", default_factory=dict)
    synced_at_s: float = keyed_field("called_s", default=0)  # the time of the last sync response
    has_shared: bool = keyed_field("has_shared", default=False)  # `shares_forecast` of the last sync request
    is_forecast_pending: bool = keyed_field("owes_forecast", default=False)  # none was sent since the last request
    site_names: list[str] = keyed_field("own", default_factory=list)  # the signals that the site supplies
    indices: dict[str, int] = keyed_field("places", default_factory=dict)  # of the signals in use
    trained_names: list[str] = keyed_field("learned", default_factory=list)  # by index, at the last training
    quick_trained_names: list[str] = keyed_field("practised", default_factory=list)  # have had their quick rounds
    withheld_names: list[str] = keyed_field("withheld", default_factory=list)  # isolated hours at the last training
    shared_names: list[str] = keyed_field("shared", default_factory=list)  # the signals whose weights are uploaded
    shared_at_s: list[float] = keyed_field("shared_at_s", default_factory=list)  # when names were added, in a year
    revision: int = keyed_field("edition", default=0)  # increases when values change, which triggers a new forecast

    def get_listings(self) -> list[SignalChannel]:
        return self.plan.channels[:FLEET_CHANNEL_COUNT]

    def get_fleet_series(self) -> dict[str, str]:
        """Return the series name of each signal that the fleet sends to this station."""
        return {channel.name: channel.series for channel in self.get_listings() if channel.name and channel.series}

    def list_names(self) -> list[str]:
        return list(dict.fromkeys([*self.get_fleet_series(), *self.site_names]))

    def list_unshared_indices(self) -> list[int]:
        return sorted(index for name, index in self.indices.items() if name not in self.shared_names)

    def assign_indices(self) -> None:
        fleet_indices = {channel.name: index for index, channel in enumerate(self.get_listings()) if channel.name}
        indices = {name: index for name, index in fleet_indices.items() if name in self.list_names()}
        free_indices = [index for index in range(SIGNAL_CHANNEL_COUNT) if index not in fleet_indices.values()]
        for name in self.site_names:
            if name not in indices and self.indices.get(name) in free_indices:
                indices[name] = self.indices[name]
                free_indices.remove(indices[name])
        for name in self.site_names:
            if name not in indices and free_indices:
                indices[name] = free_indices.pop()
        self.indices = indices
        self.shared_names = [name for name in self.shared_names if name in indices]

    def list_reassigned_indices(self) -> list[int]:
        """Return the indices whose weights were trained on a different signal than their current one."""
        return [index for name, index in self.indices.items() if self._get_trained_name(index) not in ("", name)]

    def record_training(self) -> None:
        names = {index: name for name, index in self.indices.items()}
        self.trained_names = [names.get(index, self._get_trained_name(index)) for index in range(SIGNAL_CHANNEL_COUNT)]

    def _get_trained_name(self, index: int) -> str:
        return self.trained_names[index] if index < len(self.trained_names) else ""
