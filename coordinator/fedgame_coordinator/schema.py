"""The types that the coordinator stores or reports. Each has explicit keys, which never change."""

import hmac
from datetime import datetime
from typing import Literal

from fedgame_edge.schema.enrollment import Broker, SitePreset
from fedgame_edge.schema.messages import FIRST_RELEASE, Update, get_first_release_formats
from fedgame_edge.schema.signals import ExchangeTime, SavedWeek
from fedgame_edge.util.serialization import Vector, keyed_field, serializable

WHOLE_FLEET = ""  # the group name that denotes the whole fleet


@serializable("fleet_settings", frozen=True)
class FleetSettings:
    host: str = keyed_field("host")  # the address that stations connect to
    listen: str = keyed_field("listen")
    enrollment_port: int = keyed_field("enrol_port")
    broker: Broker = keyed_field("broker")  # includes the coordinator's login, if any
    runs_broker: bool = keyed_field("runs_broker")
    package: bytes = keyed_field("package", default=b"")  # the id of the default package for new stations
    certificate: str = keyed_field("certificate", default="")  # the authority's root certificate, as PEM
    renewed_s: float = keyed_field("renewed_s", default=0)


@serializable("secrets", frozen=True)
class Secrets:
    authority_key: bytes = keyed_field("authority_key", repr=False)
    master: bytes = keyed_field("master", repr=False)  # message keys and vouchers are derived from it

    def derive_key(self, purpose: Literal["key", "voucher"], station_id: str | None, body: bytes = b"") -> bytes:
        return hmac.digest(self.master, f"{purpose} {station_id} ".encode() + body, "sha256")


@serializable("roster_entry", frozen=True)
class RosterEntry:
    """A station's settings from the operator, and the gateway that is enrolled under its name.

    Stations store a copy in their vouchers for years, so every new field needs a default.
    """

    name: str = keyed_field("name")
    site: SitePreset = keyed_field("site")
    package: bytes = keyed_field("package")  # the id of the assigned package
    since_s: float = keyed_field("since_s")  # the time of enrollment or, before that, of the invite
    station_id: str | None = keyed_field("station_id", default=None)
    token: bytes | None = keyed_field("token", default=None)  # the hash of the latest invite's token
    invite_expires_s: float | None = keyed_field("invite_expires_s", default=None)  # None once the invite is used
    certificate_expires_s: float | None = keyed_field("certificate_expires_s", default=None)
    renewed_s: float = keyed_field("renewed_s", default=0)  # the last join or renewal, which set the next two fields
    release: str = keyed_field("release", default=FIRST_RELEASE)
    formats: list[int] = keyed_field("formats", default_factory=get_first_release_formats)
    group: str = keyed_field("group", default="")  # for example a price zone

    def has_open_invite(self, now_s: float) -> bool:
        return self.invite_expires_s is not None and now_s < self.invite_expires_s


@serializable("round_state")
class RoundState:
    """A station's last upload, the update computed for it, and its aggregation state."""

    station_id: str = keyed_field("station_id")
    seq: int = keyed_field("seq", default=0)
    package: bytes = keyed_field("package", default=b"")
    head: Vector | None = keyed_field("head", default=None)
    evidence_days: int = keyed_field("evidence_days", default=0)
    trust: float | None = keyed_field("trust", default=None)
    gain: float | None = keyed_field("gain", default=None)
    budget_used: int = keyed_field("budget_used", default=0)
    last_upload_s: float = keyed_field("heard_s", default=0)
    waiting_since_s: float | None = keyed_field("waiting_since_s", default=None)
    update: Update | None = keyed_field("update", default=None)  # the response to `head`, for retransmission
    gate: Vector | None = keyed_field("gate", default=None)
    peers: dict[str, float] = keyed_field("peers", default_factory=dict)
    experts: dict[str, float] = keyed_field("experts", default_factory=dict)
    rounds: int = keyed_field("rounds", default=0)
    rejections: int = keyed_field("rejections", default=0)
    last_rejection: str = keyed_field("last_rejection", default="")
    rejected_s: float = keyed_field("rejected_s", default=0)
    release: str = keyed_field("release", default=FIRST_RELEASE)
    formats: list[int] = keyed_field("formats", default_factory=get_first_release_formats)  # supported package formats
    # warning codes; None if the station's release does not send them
    warnings: list[str] | None = keyed_field("warnings", default=None)
    allows_operator_model: bool = keyed_field("allows_operator_model", default=False)
    at_privacy_limit_s: float = keyed_field("at_privacy_limit_s", default=0)  # the last report of the privacy limit
    # the `SignalUsage` of each of the fleet's signals; None if the station's release does not report it
    signal_usage: dict[str, int] | None = keyed_field("signal_usage", default=None)


@serializable("round_summary", frozen=True)
class RoundSummary:
    round: int = keyed_field("round")
    closed_s: float = keyed_field("closed_s")
    stations: int = keyed_field("stations")
    mean_gain: float | None = keyed_field("mean_gain")


@serializable("cohort")
class Cohort:
    """The shared state of all stations that run one model package."""

    consensus: Vector = keyed_field("consensus")
    round: int = keyed_field("round", default=0)
    recent: list[RoundSummary] = keyed_field("recent", default_factory=list)
    method: str = keyed_field("method", default="")
    shared: Vector | None = keyed_field("shared", default=None)  # the aggregator's parameters


@serializable("revision", frozen=True)
class Revision:
    id: bytes = keyed_field("id")
    from_s: int = keyed_field("from_s")
    until_s: int = keyed_field("until_s")


@serializable("catalogue")
class SignalCatalog:
    """The signals' metadata. Their values are stored separately."""

    slots: list[str] = keyed_field("places", default_factory=list)  # a name for each channel; empty if removed
    # by signal name, then by group
    latest_revision_ids: dict[str, dict[str, bytes]] = keyed_field("newest", default_factory=dict)
    exchange_times: dict[str, ExchangeTime] = keyed_field("exchange_times", default_factory=dict)  # by group
    token_generation: int = keyed_field("tokens_retired", default=0)
    # published but never declared: such a name is removed when all its values are withdrawn
    provisional_names: list[str] = keyed_field("provisional_names", default_factory=list)

    def resolve_group(self, name: str, group: str) -> str | None:
        """Return the group whose series a station of `group` receives: `group`, else WHOLE_FLEET, else None."""
        groups = self.latest_revision_ids.get(name, {})
        return next((each for each in (group, WHOLE_FLEET) if each in groups), None)

    def list_missing_signals(self, group: str) -> list[str]:
        """Return the signals that have values for other groups, but none that `group` receives."""
        return [
            name
            for name, groups in self.latest_revision_ids.items()
            if groups and self.resolve_group(name, group) is None
        ]


@serializable("revision_log", frozen=True)
class RevisionLog:
    revisions: list[Revision] = keyed_field("revisions", default_factory=list)


@serializable("undo_entry", frozen=True)
class UndoEntry:
    from_s: int = keyed_field("from_s")  # the span that the publication changed
    until_s: int = keyed_field("until_s")
    saved_weeks: list[SavedWeek] = keyed_field("saved_weeks")


@serializable("undo_log", frozen=True)
class UndoLog:
    entries: list[UndoEntry] = keyed_field("entries", default_factory=list)  # oldest first
    # a station has fetched the publication before the first entry
    follows_fetch: bool = keyed_field("follows_fetch", default=False)


@serializable("series_summary", frozen=True)
class SeriesSummary:
    name: str = keyed_field("name")
    group: str | None = keyed_field("group")  # None for the whole fleet
    known_from: datetime | None = keyed_field("known_from")  # None if the name is only declared, for sites to supply
    known_until: datetime | None = keyed_field("known_until")
    gap_hours: int = keyed_field("gap_hours", default=0)  # without a value, in the next 48 and before `known_until`


@serializable("withdrawal", frozen=True)
class Withdrawal:
    series: SeriesSummary = keyed_field("series")  # after the withdrawal
    withdrawn_from: datetime = keyed_field("withdrawn_from")
    withdrawn_until: datetime = keyed_field("withdrawn_until")


@serializable("publication", frozen=True)
class Publication:
    series: SeriesSummary = keyed_field("series")
    stations: int = keyed_field("stations")  # in the fleet, or in the group
    timezone: str | None = keyed_field("timezone")  # the default for times whose zone the file does not state
    new_hours: float = keyed_field("new_hours")  # includes corrected hours
    # past hours, which keep their previously published values
    refused_hours: float = keyed_field("refused_hours")
    summary: list[str] = keyed_field("summary")  # a description of the parsed file, in lines
    skipped: dict[str, int] = keyed_field("skipped")  # the count of rows, lists or series for each reason
    dry_run: bool = keyed_field("dry_run")


@serializable("stamp", frozen=True)
class BackupMetadata:
    """A record that exists only in a backup, never in a live database."""

    created_s: float = keyed_field("made_s")


@serializable("deletions", frozen=True)
class DeletionCounter:
    count: int = keyed_field("count", default=0)


@serializable("retirements", frozen=True)
class KeyRotations:
    times_s: list[int] = keyed_field("moments_s", default_factory=list)  # ascending


@serializable("inherited", frozen=True)
class InheritedRevocations:
    # revocation times by serial number, as text because the number exceeds msgpack's integers
    listed_s: dict[str, float] = keyed_field("listed_s", default_factory=dict)


@serializable("station_status")  # not frozen, which would triple the time to create one
class StationStatus:
    name: str = keyed_field("name")
    # the MQTT client id and the certificate's common name; None until the station has joined
    station_id: str | None = keyed_field("station_id")
    group: str | None = keyed_field("group")
    state: str = keyed_field("state")
    reason: str = keyed_field("why")
    model: str = keyed_field("model")
    last_contact: datetime | None = keyed_field("last_heard")
    rounds: int = keyed_field("rounds")
    evidence_days: int = keyed_field("evidence_days")
    trust: float | None = keyed_field("trust")
    gain: float | None = keyed_field("gain")
    peers: dict[str, float] = keyed_field("peers")
    experts: dict[str, float] = keyed_field("experts")
    # of the monthly byte budget; 0 if the station has not uploaded this month
    budget_used_percent: int = keyed_field("budget_used_percent")
    certificate_expires: datetime | None = keyed_field("certificate_expires")
    rejections: int = keyed_field("rejections")
    last_rejection: str | None = keyed_field("last_rejection")
    warnings: list[str] = keyed_field("warnings")  # the codes in the last upload
    sends_warnings: bool = keyed_field("sends_warnings")  # false until its first upload
    notices: list[str] = keyed_field("notices")  # messages about the byte budget and the certificate
    problems: list[str] = keyed_field("problems")  # keys of PROBLEMS, most severe first
    invite_expires: datetime | None = keyed_field("invite_expires")
    release: str | None = keyed_field("release")  # None until it has joined
    package_formats: list[int] = keyed_field("package_formats")  # supported by the station
    assigned_model: str = keyed_field("assigned_model")
    declined_model: str | None = keyed_field("declined_model")  # the assigned model, if the station declines it
    pending: list[str] = keyed_field("pending")  # descriptions of changes that have not reached the station
    pending_codes: list[str] = keyed_field("pending_codes")  # one for each item of `pending`
    # for each signal, any of `stored`, `used`, `unused` and `missing`; None if the station does not report them
    signals: dict[str, tuple[str, ...]] | None = keyed_field("signals")


@serializable("cohort_status", frozen=True)
class CohortStatus:
    model: str = keyed_field("model")
    recipe: str = keyed_field("recipe")
    interval_min: float = keyed_field("interval_min")
    round: int = keyed_field("round")
    last_round: datetime | None = keyed_field("last_round")
    stations: int = keyed_field("stations")
    recent_rounds: list[RoundSummary] = keyed_field("recent_rounds")


@serializable("fleet_status", frozen=True)
class FleetStatus:
    fleet: str = keyed_field("fleet")
    as_of: datetime = keyed_field("as_of")
    broker: str = keyed_field("broker")
    cohorts: list[CohortStatus] = keyed_field("cohorts")
    stations: list[StationStatus] = keyed_field("stations")
    release: str = keyed_field("release")  # the coordinator's
    releases: dict[str, int] = keyed_field("releases")  # the station count for each release
    pending: dict[str, int] = keyed_field("pending")  # the station count for each pending change


@serializable("site_result", frozen=True)
class SiteResult:
    name: str = keyed_field("name")
    mean_kw: float = keyed_field("mean_kw")
    base_error: float | None = keyed_field("base_error")  # scaled quantile score over the test days
    error: float | None = keyed_field("error")
    trust: float = keyed_field("trust")
    rounds: int = keyed_field("rounds")
    payload_bytes: int = keyed_field("payload_bytes")
    link_bytes: int = keyed_field("link_bytes")
    peers: dict[str, float] = keyed_field("peers")
