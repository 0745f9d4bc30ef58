"""Stores a station's settings, which come from its installer and its fleet."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC
from functools import lru_cache, partial
from typing import Any

from fedgame_edge.model.site_parameters import SiteParameters
from fedgame_edge.schema.enrollment import Membership
from fedgame_edge.schema.settings import Profile, Settings
from fedgame_edge.timeseries.calendar import Calendar, find_zone, unpack_holidays
from fedgame_edge.util import serialization
from fedgame_edge.util.sqlite import Database


def build_calendar(settings: Settings) -> Calendar:
    days = unpack_holidays(settings.country_holidays)
    if settings.holidays and not settings.country:  # within its date range, the coordinator's list takes precedence
        days = [
            *days[: bisect_left(days, min(settings.holidays))],
            *settings.holidays,
            *days[bisect_right(days, max(settings.holidays)) :],
        ]
    return Calendar(find_zone(settings.timezone) if settings.timezone else UTC, tuple(days))


def get_site_parameters(settings: Settings) -> SiteParameters:
    return SiteParameters(settings.site_limit_kw, tuple(settings.capacity_changes), settings.contract_limit_kw)


class SettingsStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._decode_settings = lru_cache(maxsize=1)(partial(database.decode_record, Settings))

    def read_settings(self) -> Settings:
        packed = self._database.get_packed_record("settings")
        return Settings() if packed is None else self._decode_settings(packed)

    def update_settings(self, values_by_key: Mapping[str, object] | None = None, /, **changes: Any) -> None:
        """Store new values, selected by stored key in `values_by_key`, and by attribute name in `changes`."""

        def apply_changes() -> Settings:
            return replace(serialization.replace_values(self.read_settings(), values_by_key or {}), **changes)

        if apply_changes() == self.read_settings():
            return  # no write, so this succeeds on a read-only disk
        with self._database.transaction():
            packed = self._database.get_packed_record("settings")
            stored = serialization.parse_msgpack(packed) if packed else {}  # preserves a later release's fields
            self._database.put_record("settings", stored | serialization.to_primitive(apply_changes()))

    def apply_fleet_defaults(self, membership: Membership) -> None:
        """Apply the invite. Its time zone overrides the site's; its sources apply only if the site has none."""
        settings = self.read_settings()
        self.update_settings(
            fleet=membership.fleet,
            holidays=membership.holidays,
            invited_country=membership.site.country.upper(),
            country_holidays=settings.country_holidays if settings.country else b"",
            timezone=membership.site.timezone or settings.timezone,
        )
        if not settings.sources and membership.site.sources:
            self.update_settings(sources=membership.site.sources, sources_are_preset=True)

    def get_profile(self) -> Profile:
        return self.read_settings().profile or Profile()
