"""Configures a station: its site options, its country's holidays, and joining or leaving a fleet."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fedgame_edge.diagnostics import status
from fedgame_edge.federation import consent
from fedgame_edge.federation.enrollment import Identity
from fedgame_edge.ingest.sources.source import to_absolute_url
from fedgame_edge.model.package import Package
from fedgame_edge.protocol.enrollment import Invite
from fedgame_edge.schema.enrollment import Membership
from fedgame_edge.schema.settings import LinkRecord
from fedgame_edge.service.repair import repair_existing_state
from fedgame_edge.service.workers import Workers
from fedgame_edge.signals.sources import create_signal_source
from fedgame_edge.storage import profiles, recovery
from fedgame_edge.storage.membership import MembershipFiles
from fedgame_edge.storage.settings import SettingsStore
from fedgame_edge.storage.signals import SignalStore
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.timeseries.calendar import find_zone, list_holidays, pack_holidays
from fedgame_edge.util import atomic_files
from fedgame_edge.util.errors import InputError, StorageError

log = logging.getLogger(__name__)


def parse_country(text: str) -> str:
    """Return the code in upper case, or an empty string for `none`. Raises InputError if the code is unknown."""
    country = text.strip().upper()
    if country == "NONE":
        return ""
    list_holidays(country, range(0))
    return country


def store_country(settings: SettingsStore, country: str) -> None:
    """Store a result of `parse_country`. If it is empty, only the holidays of the current fleet apply."""
    changes: dict[str, object] = {"country": country, "country_holidays": pack_holidays(list_holidays(country))}
    if not country and not settings.read_settings().fleet:
        changes |= {"invited_country": "", "holidays": []}
    settings.update_settings(changes)


def refresh_holidays(settings: SettingsStore, membership_files: MembershipFiles) -> None:
    """Reload the holidays from the installed calendars. If that fails, the stored dates are kept."""
    with suppress(InputError, StorageError):  # the coordinator may know a country that these calendars lack
        if stored := membership_files.read_membership():
            settings.update_settings(invited_country=stored.membership.site.country.upper())
        holidays = list_holidays(settings.read_settings().effective_country)
        settings.update_settings(country_holidays=pack_holidays(holidays))


@dataclass(frozen=True)
class SiteOptions:
    """The options that `Station.configure` and `Station.join` share. A default leaves its setting unchanged."""

    timezone: str | None = None
    profile: Sequence[str] = ()
    sources: Sequence[str] | None = None
    publish: str | None = None
    http: str | None = None
    signals: Mapping[str, str] | None = None  # a URL for each name
    country: str | None = None

    def to_settings(self) -> dict[str, object]:
        """Return the changes to the settings. Raises InputError for an invalid option."""
        changes = Workers.parse_urls(self.sources, self.publish, self.http)
        if self.sources is not None:
            changes["sources_are_preset"] = False
        if self.signals is not None:
            urls = {name: to_absolute_url(url) for name, url in self.signals.items()}
            for name, url in urls.items():
                create_signal_source(name, url, "")
            changes["signal_sources"] = urls
        if self.timezone:
            changes["timezone"] = find_zone(self.timezone).key
        if self.country is not None:
            changes["country"] = parse_country(self.country)
        if self.profile:
            profiles.merge_profiles(self.profile)
            bundled = profiles.list_bundled_profiles()
            changes["own_profiles"] = [name if name in bundled else str(Path(name).resolve()) for name in self.profile]
        return changes


def configure_station(state: StateDirectory, options: SiteOptions, interval_min: int | None = None) -> None:
    changes = options.to_settings()
    repair_existing_state(state)
    stored = MembershipFiles(state.path).read_membership()
    if interval_min:
        package = Package.load_shipped(interval_min * 60)
        if package.manifest.interval_s != state.settings.read_settings().interval_s:
            if stored:
                raise InputError("the fleet sets this station's interval: ask its operator for `coordinator assign`")
            changes |= {"interval_s": package.manifest.interval_s, "package": b""}
    with state.database.transaction():
        state.settings.update_settings(changes)
        _apply_options(state.settings, state.signals, options)
        if options.profile or state.settings.read_settings().profile is None:
            _combine_profiles(state.settings, stored.membership if stored else None)
        if "interval_s" in changes:
            state.learning.reset_progress()
    refresh_holidays(state.settings, MembershipFiles(state.path))


def join_fleet(
    state: StateDirectory,
    invite_text: str | None,
    options: SiteOptions,
    consent_options: consent.ConsentOptions,
    is_cancelled: Callable[[], bool] = lambda: False,
) -> None:
    """Validate all options before using the invite, which is valid only once."""
    changes = options.to_settings() | consent.parse_options(consent_options)
    invite = None if invite_text is None else Invite.parse_invite(invite_text)
    repair_existing_state(state)
    previous = state.settings.read_settings()
    consent.check_options(previous, consent_options)
    identity = Identity(state.path, is_cancelled=is_cancelled)
    if invite:
        if not previous.fleet and not options.profile:
            profiles.merge_profiles(previous.own_profiles)
        membership = identity.join_fleet(invite, bool(options.timezone or previous.timezone))
    else:
        membership = identity.require_membership().membership
    is_new_fleet = previous.fleet != membership.fleet

    with state.database.transaction():
        if is_new_fleet:
            state.settings.apply_fleet_defaults(membership)
            state.signals.delete_fleet_signals()
            state.learning.reset_progress()
        state.settings.update_settings(changes | consent.bind_to_fleet(previous, consent_options, membership.fleet))
        _apply_options(state.settings, state.signals, options)
        if options.profile or previous.profile is None or (is_new_fleet and membership.site.profiles):
            _combine_profiles(state.settings, membership)
        if is_new_fleet or (consent_options.allow_whole_model and not previous.allow_whole_model):
            link = state.link.read_record()
            offer = None if is_new_fleet else link.pending_offer  # preferred, as the membership's may be months old
            state.link.save_record(replace(link, refused_package=b"", pending_offer=offer or membership.offer))
        if consent_options.privacy and not previous.privacy:
            progress = state.learning.read_progress()
            progress.upload_state.outbox = None  # a pending upload has no noise
            state.learning.save_progress(progress)
        if consent_options.share_forecast and not consent.is_forecast_shared(previous):
            with state.signals.edit_state() as signals:
                signals.has_shared = False  # so that the forecast is sent now, and not at the next exchange
        if consent.resolves_problem(consent_options, state.link.read_record().problem_code):
            state.link.save_link_error(None)
    refresh_holidays(state.settings, MembershipFiles(state.path))
    if state.settings.read_settings() != previous:
        # A repair falls back on the snapshot, whose privacy settings must never be older than the database's.
        recovery.write_snapshot(state.database)
    _log_join_summary(state, membership)


def leave_fleet(state: StateDirectory, force: bool) -> None:
    """Keep the history, the head, and the spent privacy and byte budgets."""
    identity = Identity(state.path)
    with atomic_files.lock_directory(state.path):
        if force:
            identity.delete_membership()
        else:
            identity.leave_fleet()
        with state.database.transaction():
            link = state.link.read_record()
            state.link.save_record(LinkRecord(link.month, link.month_bytes))
            state.settings.update_settings(fleet="", shares_with="", shares_details_with="", runs_models_of="")
            state.signals.delete_fleet_signals()
            state.learning.reset_progress()


def _log_join_summary(state: StateDirectory, membership: Membership) -> None:
    """Log the coordinator's presets with %r, so that no control character in them reaches a terminal."""
    settings = state.settings.read_settings()
    for source in status.list_source_statuses(settings, membership):
        if source.from_coordinator:
            log.warning("the coordinator has preset the source %r. `sources` replaces or clears it", source.url)
    if presets := status.describe_presets(settings, membership):
        log.info("the coordinator has preset: %s", ", ".join(map(repr, presets)))
    spent_rho = state.learning.read_progress().privacy_rho
    if uploads_left := consent.count_uploads_left(settings, spent_rho):
        log.info(
            "uploads left within this site's limit on epsilon, which is %g: %d", settings.max_epsilon, uploads_left
        )
    for notice in status.read_notices(state):
        log.warning("%s", notice)


def _apply_options(settings: SettingsStore, signals: SignalStore, options: SiteOptions) -> None:
    """Store the state that depends on `options`. Their settings must already be stored."""
    if options.country is not None:
        store_country(settings, settings.read_settings().country)
    for name in options.signals or ():
        signals.register_local_signal(name)


def _combine_profiles(settings: SettingsStore, membership: Membership | None) -> None:
    """The site's own profiles override those of its invite."""
    invite_profiles = status.list_invite_profiles(membership)
    settings.update_settings(
        profile=profiles.merge_profiles([*invite_profiles, *settings.read_settings().own_profiles])
    )
