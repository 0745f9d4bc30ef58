"""Builds the `status` report, including the coordinator's presets. It shows no URL's credentials or options."""

import time
from datetime import datetime

from fedgame_edge.diagnostics.health_monitor import HealthMonitor
from fedgame_edge.federation import consent
from fedgame_edge.federation.learner_manager import LearnerManager
from fedgame_edge.ingest.sources.source import parse_source_url
from fedgame_edge.schema.enrollment import Membership
from fedgame_edge.schema.reports import Notice, SourceStatus, Status
from fedgame_edge.schema.settings import Settings
from fedgame_edge.signals.monitor import SignalMonitor
from fedgame_edge.signals.sync_schedule import create_forecast_schedule, create_sync_schedule
from fedgame_edge.storage import profiles
from fedgame_edge.storage.membership import MembershipFiles
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.training import differential_privacy
from fedgame_edge.util.errors import InputError


def list_source_statuses(settings: Settings, membership: Membership | None) -> list[SourceStatus]:
    are_preset = settings.sources_are_preset
    if are_preset is None:
        are_preset = membership is not None and settings.sources == membership.site.sources
    return [SourceStatus(_redact_url(url), are_preset) for url in settings.sources]


def describe_presets(settings: Settings, membership: Membership | None) -> list[str]:
    """Return the coordinator's presets that are in effect, other than the sources."""
    if membership is None:
        return []
    presets = [f"profile {name}" for name in list_invite_profiles(membership)]
    if settings.timezone and settings.timezone == membership.site.timezone:
        presets.append(f"time zone {settings.timezone}")
    if settings.holidays and not settings.country:
        presets.append(f"{len(settings.holidays)} holidays ({membership.site.country or 'no country named'})")
    return presets


def list_invite_profiles(membership: Membership | None) -> list[str]:
    """Return only bundled profiles: any other name would be opened as a file on the gateway."""
    bundled = profiles.list_bundled_profiles()
    return [name for name in membership.site.profiles if name in bundled] if membership else []


def read_notices(state: StateDirectory) -> list[Notice]:
    settings = state.settings.read_settings()
    offer, package = state.link.read_record().pending_offer, state.packages.get_package(settings.package)
    return consent.list_notices(settings, offer, package, state.learning.read_progress().privacy_rho)


def _redact_url(url: str) -> str:
    try:
        return str(parse_source_url(url))
    except InputError:
        return "an invalid URL"


def read_status(
    state: StateDirectory, learners: LearnerManager, health: HealthMonitor, signal_monitor: SignalMonitor
) -> Status:
    learner, now_s = learners.load_learner(), time.time()
    progress, link = state.learning.read_progress(), state.link.read_record()
    stored = MembershipFiles(state.path).read_membership()
    membership = stored.membership if stored else None
    settings, profile, spent_rho = state.settings.read_settings(), state.settings.get_profile(), progress.privacy_rho
    signals, is_shared = state.signals.read_state(), consent.is_forecast_shared(settings)
    schedule = create_sync_schedule(signals, membership.station_id) if membership else None
    forecast_schedule = create_forecast_schedule(signals, membership.station_id) if membership and is_shared else None
    trust, gain = learner.get_validation_result()
    declined = consent.get_declined_offer(settings, link.pending_offer)

    def to_local_time(time_s: float | None) -> datetime | None:
        return None if time_s is None else datetime.fromtimestamp(int(time_s), learner.calendar.zone)

    return Status(
        name=membership.name if membership else None,
        broker=str(membership.broker) if membership else None,
        certificate_expires=to_local_time(membership.expires_s) if membership else None,
        server_keys_retired=to_local_time(stored.retired_before_s or None) if stored else None,
        timezone=settings.timezone or None,
        country=settings.effective_country or None,
        profile=profile.description or "defaults",
        sources=list_source_statuses(settings, membership),
        preset_by_coordinator=describe_presets(settings, membership),
        model=f"{learner.model.manifest.recipe} {learner.model.package.id.hex()[:12]}",
        allows_operator_model=consent.allows_operator_models(settings),
        declined_model=declined.package.hex()[:12] if declined else None,
        interval_min=learner.model.manifest.interval_s / 60,
        site_limit_kw=settings.site_limit_kw,
        contract_limit_kw=settings.contract_limit_kw,
        capacity_changes={
            datetime.fromtimestamp(change.from_s, learner.calendar.zone).isoformat(): change.factor
            for change in settings.capacity_changes
        },
        history_days=round(learners.read_training_history(learner, now_s).count_known_days(), 1),
        last_reading=to_local_time(state.load.find_last_known_s(int(now_s))),
        rounds=progress.rounds,
        last_update=to_local_time(link.last_update_s),
        next_exchange=to_local_time(schedule.get_next_time_s(now_s)) if schedule else None,
        upload_waiting=progress.upload_state.outbox is not None,
        trust=round(trust, 2),
        gain=None if gain is None else round(gain, 4) + 0.0,  # never -0
        payload_bytes_up=link.payload_bytes_up,
        payload_bytes_down=link.payload_bytes_down,
        link_bytes_this_month=link.add_wire_bytes(0),
        monthly_byte_budget=profile.monthly_bytes,
        privacy_epsilon=round(differential_privacy.compute_epsilon(spent_rho), 3) if spent_rho else None,
        privacy_delta=differential_privacy.DELTA if spent_rho else None,
        privacy_max_epsilon=settings.max_epsilon if settings.privacy else None,
        privacy_uploads_left=consent.count_uploads_left(settings, spent_rho),
        signals=signal_monitor.list_statuses(),
        shares_forecast=is_shared,
        next_forecast_call=to_local_time(forecast_schedule.get_next_time_s(now_s)) if forecast_schedule else None,
        problem=link.problem or link.refused_reason or None,
        problem_code=(link.problem_code if link.problem else link.refused_code) or None,
        warnings=health.list_warnings(now_s),
        notices=read_notices(state),
    )
