"""The problems that a station can have, each with a description and a remedy for the operator.

The keys identify the problems in `coordinator status --json`, in the fleet page's URLs, and in the metrics.
"""

from typing import NamedTuple

from fedgame_edge.schema.reports import INFORMATIONAL_CODES


class Problem(NamedTuple):
    title: str
    description: str
    remedy: str  # commands are in backticks


_RUN_STATUS_REMEDY = "`fedgame-edge status` on the gateway names the meter and the remedy."
_CHECK_GATEWAY_REMEDY = "Check the gateway's power and link, and run `fedgame-edge doctor` on it."

PROBLEMS = {  # most severe first
    "rejected": Problem(
        "Rejected",
        "Since its last good upload, a message from it was refused, or it could not decode one.",
        "Run `fedgame-edge doctor` on the gateway, and check that its release is not too old.",
    ),
    "silent": Problem(
        "Silent",
        "No upload for a week.",
        f"{_CHECK_GATEWAY_REMEDY} If the site has closed, revoke the station.",
    ),
    "late": Problem("Late", "No upload for a day and a half.", _CHECK_GATEWAY_REMEDY),
    "no_load": Problem(
        "No load",
        "The station has no readings, so its forecast is not meaningful.",
        "On the gateway, restart with a live meter (`fedgame-edge run --source URL`), or run "
        "`fedgame-edge import FILE`.",
    ),
    "stale_load": Problem(
        "Load has ended",
        "The station has had no new load for days, so its forecast is out of date.",
        "On the gateway, restart with a live meter (`fedgame-edge run --source URL`), or run "
        "`fedgame-edge import FILE` with newer load.",
    ),
    "unreadable_source": Problem("Source cannot be read", "A meter or its file cannot be read.", _RUN_STATUS_REMEDY),
    "silent_meter": Problem("Meter has stopped", "A meter no longer sends readings.", _RUN_STATUS_REMEDY),
    "duplicate_meter": Problem("Load counts twice", "Two meters report the same load.", _RUN_STATUS_REMEDY),
    "stuck_meter": Problem(
        "Meter is stuck",
        "A meter has shown one value for days. If that is zero, the site may be closed.",
        _RUN_STATUS_REMEDY,
    ),
    "wrong_unit": Problem(
        "Wrong unit", "A meter's values appear to be wrong by a factor of 1,000.", _RUN_STATUS_REMEDY
    ),
    "implausible_reading": Problem(
        "Implausible readings", "A meter reported values that were excluded from the load.", _RUN_STATUS_REMEDY
    ),
    "wrong_clock": Problem("Wrong clock", "A meter and its gateway disagree about the time.", _RUN_STATUS_REMEDY),
    "site_limit_exceeded": Problem(
        "Site limit is exceeded",
        "The measured load exceeds the declared site limit, so the forecast does not apply that limit.",
        "On the gateway, correct or clear the limit with `fedgame-edge site --site-limit KW`.",
    ),
    "biased_forecast": Problem(
        "Forecast is biased",
        "The recent forecasts were too high or too low.",
        "If the site has gained or lost chargers, declare that with `fedgame-edge site --capacity-change DATE=FACTOR`.",
    ),
    "outside_band": Problem(
        "Load leaves the forecast's range",
        "The recent load was often outside the forecast's range.",
        "Ask the site whether its use has changed. The station's own page shows the load and the forecast.",
    ),
    "missing_signal": Problem(
        "Signal is missing",
        "A signal, such as a price, lacks values for hours ahead. The station forecasts those without it.",
        "Publish the signal's next values with `fedgame-edge coordinator signal SIGNAL FILE`, before the exchange.",
    ),
    "unused_signal": Problem(
        "Signal is not used",
        "The station does not learn from a signal.",
        "`fedgame-edge status` on the gateway says why.",
    ),
    "other": Problem(
        "Another warning",
        "The station sends a warning that this coordinator's release does not know.",
        "`fedgame-edge status` on the gateway explains it.",
    ),
    "declined": Problem(
        "Declines its model",
        "The model assigned to it ships in no release that the station knows. It keeps its current model.",
        "If the model is your own, ask the site to run `fedgame-edge join --allow-operator-model`, with "
        "`--allow-whole-model` if it is trained from scratch. Or assign a released one. If it is from a later "
        "release, upgrade the gateway.",
    ),
    "privacy_limit": Problem(
        "Privacy limit reached",
        "The site adds noise, and has reached its limit on epsilon. It still forecasts, and uploads nothing.",
        "That is the site's choice. It can raise the limit with `fedgame-edge join --max-epsilon EPSILON`.",
    ),
    "budget": Problem(
        "Byte budget nearly spent",
        "A station stops its rounds when it has sent and received its month's bytes. It still forecasts.",
        "Give the gateway a profile with more `monthly_bytes`, or wait for the next month.",
    ),
    "certificate": Problem(
        "Certificate not renewed",
        "A station renews its certificate automatically, and this one is overdue.",
        "Check that the gateway can reach the coordinator's enrollment port.",
    ),
    "expired": Problem(
        "Invite expired",
        "Its invite expired before it was used.",
        "Make a new one with `fedgame-edge coordinator invite NAME`, or revoke the name.",
    ),
    "invited": Problem(
        "Invited",
        "Its invite has not been used yet.",
        "On the gateway, run `fedgame-edge join INVITE`. If the invite is lost, invite the name again.",
    ),
    "joined": Problem(
        "Joined",
        "It has joined, and has not uploaded yet.",
        "That takes a few minutes. If it takes longer, run `fedgame-edge doctor` on the gateway.",
    ),
    "short_history": Problem(
        "Short history",
        "With under 14 days of load, its forecast is less accurate.",
        "Wait, or run `fedgame-edge import FILE` on the gateway with a file of earlier load.",
    ),
}
# Normal states of a new station, which need no action.
TRANSIENT_PROBLEMS = frozenset({"invited", "joined", *INFORMATIONAL_CODES})
