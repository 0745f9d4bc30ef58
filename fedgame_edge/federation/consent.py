"""The consent policy: which model packages a site runs, and what it uploads. No I/O.

1. A station runs released packages, and the one that it already has. Other packages need `allow_operator_model`.
2. A model that uploads all of its weights needs `allow_whole_model`.
3. The forecast is shared only with `share_forecast`, and never together with noise, which it would defeat. A site
   that consented before the details existed shares only hourly means, until it withdraws that consent and gives it
   again. Repeating `share_forecast` widens nothing, because a script may pass it at each start.
4. With noise, uploads stop at `max_epsilon`. If the noise setting is corrupt, they stop until it is set again.
5. Consent under 1 and 3 is stored as the id of its fleet. So corruption cannot enable it, and another fleet lacks it.
6. Only the site gives consent. A repair or a restore never enables it, and never disables noise.
"""

import logging
from dataclasses import dataclass, replace
from typing import Any

from fedgame_edge.model.package import Package, is_released
from fedgame_edge.schema.messages import Offer
from fedgame_edge.schema.reports import Notice
from fedgame_edge.schema.settings import EPSILON_BOUNDS, Privacy, Settings
from fedgame_edge.schema.training import Manifest
from fedgame_edge.training.differential_privacy import count_remaining_uploads
from fedgame_edge.util import serialization
from fedgame_edge.util.errors import FedgameError, InputError, RefusedError

log = logging.getLogger(__name__)
PRIVACY_LIMIT_NOTICE = Notice(
    "privacy_limit",
    "Another upload would pass this site's limit on epsilon, so uploads have stopped. "
    "The station still trains by itself, gets signals and forecasts.",
    "To upload again, `join` with a higher `max_epsilon`, or with more noise in `privacy`.",
)
MEAN_ONLY_NOTICE = Notice(
    "shares_mean_only",
    "This site shares only its hourly mean forecast, as it agreed to under an earlier release.",
    "To also share its quarter hours, their spread, its contract limit with that risk, and its deferrable energy, for "
    "up to four days, turn sharing off and then on again.",
)


@dataclass(frozen=True)
class ConsentOptions:
    """The arguments of `Station.join`. None leaves a setting unchanged."""

    privacy: Privacy | bool | None = None
    max_epsilon: float | None = None
    allow_whole_model: bool | None = None
    allow_operator_model: bool | None = None
    share_forecast: bool | None = None


def allows_operator_models(settings: Settings) -> bool:
    return bool(settings.fleet) and settings.runs_models_of == settings.fleet


def is_forecast_shared(settings: Settings) -> bool:
    has_consent = bool(settings.fleet) and settings.shares_with == settings.fleet
    return has_consent and settings.privacy is None and not settings.privacy_lost


def are_details_shared(settings: Settings) -> bool:
    return is_forecast_shared(settings) and settings.shares_details_with == settings.fleet


def _has_mean_only_consent(settings: Settings) -> bool:
    """Return whether the site's last consent predates the details, even if a repair or a restore has disabled it."""
    return settings.had_mean_only_consent or (is_forecast_shared(settings) and not are_details_shared(settings))


def is_model_allowed(settings: Settings, offer: Offer) -> bool:
    """The current package is always allowed, so that a corrupt copy can be downloaded again."""
    return is_released(offer.sha256) or offer.package == settings.package or allows_operator_models(settings)


def get_declined_offer(settings: Settings, offer: Offer | None) -> Offer | None:
    return offer if offer and not is_model_allowed(settings, offer) else None


def count_uploads_left(settings: Settings, spent_rho: float) -> int | None:
    """Return None if the site adds no noise."""
    return count_remaining_uploads(settings.privacy, spent_rho, settings.max_epsilon) if settings.privacy else None


def check_upload_scope(settings: Settings, manifest: Manifest, error_type: type[FedgameError]) -> None:
    if manifest.uploads_whole_model and not settings.allow_whole_model:
        message = "this model uploads all of its weights, which needs `join` with `allow_whole_model`"
        raise error_type(message, code="whole_model_not_allowed")


def create_privacy_lost_error(error_type: type[FedgameError] = RefusedError) -> FedgameError:
    message = "corruption has made the privacy setting unreadable, so nothing is uploaded: `join` with `privacy` again"
    return error_type(message, code="privacy_lost")


def parse_options(options: ConsentOptions) -> dict[str, object]:
    """Return the changes to the settings that do not depend on the fleet. Raises InputError."""
    changes: dict[str, object] = {}
    if options.privacy is not None:
        try:
            privacy = None
            if options.privacy is not False:  # the round trip validates the bounds
                privacy = serialization.unpack_record(Privacy, serialization.pack_record(options.privacy))
        except ValueError as error:
            raise InputError(str(error), code="invalid_privacy") from error
        changes |= {"privacy": privacy, "privacy_lost": False}
    if options.max_epsilon is not None:
        low, high = EPSILON_BOUNDS.low, EPSILON_BOUNDS.high
        if not low <= options.max_epsilon <= high:
            message = f"`max_epsilon` must be from {low:g} to {high:,.0f}, got {options.max_epsilon:g}"
            raise InputError(message, code="invalid_max_epsilon")
        changes["max_epsilon"] = float(options.max_epsilon)
    if options.allow_whole_model is not None:
        changes["allow_whole_model"] = options.allow_whole_model
    return changes


def check_options(settings: Settings, options: ConsentOptions) -> None:
    """Raise InputError if `options` conflict with each other, or with the `settings` that they leave unchanged."""
    shares_forecast = is_forecast_shared(settings) if options.share_forecast is None else options.share_forecast
    adds_noise = bool(settings.privacy if options.privacy is None else options.privacy)
    if shares_forecast and adds_noise:
        message = "`share_forecast` and `privacy` cannot be combined: a shared forecast reveals what the noise hides"
        raise InputError(message, code="sharing_with_noise")
    if shares_forecast and options.privacy is None and settings.privacy_lost:
        raise create_privacy_lost_error(InputError)
    if options.max_epsilon is not None and not adds_noise:
        message = "`max_epsilon` limits what uploads with noise may reveal, so it needs `privacy`"
        raise InputError(message, code="max_epsilon_without_noise")


def bind_to_fleet(settings: Settings, options: ConsentOptions, fleet_id: str) -> dict[str, object]:
    """Return the changes to the settings that store consent for `fleet_id`. Consent to another fleet is dropped."""
    previous = settings if settings.fleet == fleet_id else Settings()
    shares = is_forecast_shared(previous) if options.share_forecast is None else options.share_forecast
    allows = allows_operator_models(previous) if options.allow_operator_model is None else options.allow_operator_model
    is_mean_only = _has_mean_only_consent(previous) and options.share_forecast is not False
    consents = {"shares_with": shares, "shares_details_with": shares and not is_mean_only, "runs_models_of": allows}
    changes: dict[str, object] = {name: fleet_id if is_given else "" for name, is_given in consents.items()}
    return changes | {"had_mean_only_consent": is_mean_only}


def resolves_problem(options: ConsentOptions, problem_code: str) -> bool:
    if problem_code == PRIVACY_LIMIT_NOTICE.code:
        return options.privacy is not None or options.max_epsilon is not None
    return problem_code == "privacy_lost" and options.privacy is not None


def restrict_after_repair(previous: Settings, repaired: Settings) -> dict[str, object]:
    """Return the changes that withdraw each consent that `repaired` has from an older copy, and `previous` lacked."""
    changes: dict[str, object] = {}
    if repaired.runs_models_of and not allows_operator_models(previous):
        changes["runs_models_of"] = ""
        log.warning("the operator's own models are declined: `join` with `allow_operator_model` to allow them again")
    if repaired.shares_with and not is_forecast_shared(previous):
        changes |= {"shares_with": "", "had_mean_only_consent": _has_mean_only_consent(repaired)}
        log.warning("the forecast is no longer shared: `join` with `share_forecast` to share it again")
    if repaired.shares_details_with and not are_details_shared(previous):
        changes["shares_details_with"] = ""
    return changes


def restrict_after_restore(current: Settings, restored: Settings) -> dict[str, object]:
    """Return the changes to `restored` that keep the site's `current` noise, and its refusals in the same fleet."""
    changes: dict[str, Any] = {"had_mean_only_consent": _has_mean_only_consent(restored)}
    if current.privacy or (current.privacy_lost and restored.privacy is None):
        changes |= {
            "privacy": current.privacy,
            "privacy_lost": current.privacy_lost,
            "max_epsilon": current.max_epsilon,
        }
    if restored.fleet == current.fleet:
        changes["had_mean_only_consent"] = _has_mean_only_consent(current)
        if not allows_operator_models(current):
            changes["runs_models_of"] = ""
        if not current.allow_whole_model:
            changes["allow_whole_model"] = False
        if not is_forecast_shared(current):
            changes["shares_with"] = ""
        if not are_details_shared(current):
            changes["shares_details_with"] = ""
    if not is_forecast_shared(replace(restored, **changes)):  # otherwise disabling the noise would enable sharing
        changes["shares_with"] = ""
    return changes


def can_restore_package(current: Settings, restored: Settings, package: Package) -> bool:
    """Return False for an operator's package that the station has replaced since the backup, and now declines."""
    return restored.fleet != current.fleet or is_model_allowed(current, Offer(package.sha256, len(package.data), b""))


def create_declined_notice(offer: Offer) -> Notice:
    return Notice(
        "declined_model",
        f"This station declines the fleet's model {offer.package.hex()[:12]}, which ships in no release that it knows. "
        "It still forecasts and trains, with the model that it has.",
        "If the model is from a later release, upgrade the station. If it is the operator's own, and you trust the "
        "operator with this site's load, `join` with `allow_operator_model`. A model that is trained from scratch "
        "also needs `allow_whole_model`.",
    )


def list_notices(settings: Settings, offer: Offer | None, package: Package | None, spent_rho: float) -> list[Notice]:
    """Return the consequences of the site's choices, given the stored `offer` and the current `package`."""
    if not settings.fleet:
        return []
    notices = []
    if declined_offer := get_declined_offer(settings, offer):
        notices.append(create_declined_notice(declined_offer))
    if package and not is_released(package.sha256) and not allows_operator_models(settings):
        cause = (
            f"This station runs the operator's model {package.id.hex()[:12]}, which ships in no release. "
            "It keeps that one, and declines any other such model."
        )
        remedy = "To stop running it, ask the operator to assign a released model. `leave` stops the uploads."
        notices.append(Notice("operator_model", cause, remedy))
    if count_uploads_left(settings, spent_rho) == 0:
        notices.append(PRIVACY_LIMIT_NOTICE)
    if is_forecast_shared(settings) and not are_details_shared(settings):
        notices.append(MEAN_ONLY_NOTICE)
    return notices
