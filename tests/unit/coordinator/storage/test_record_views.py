"""A view has the same values as the record that the serializer decodes."""

from dataclasses import fields

import msgpack
import pytest

from fedgame_coordinator.schema import RosterEntry, RoundState
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.record_views import create_view_decoder
from fedgame_edge.schema.enrollment import SitePreset
from fedgame_edge.util.serialization import pack_record, unpack_record
from fedgame_edge.util.sqlite import CorruptDataError


@pytest.fixture
def database(tmp_path):
    return FleetStore(tmp_path).database


@pytest.mark.parametrize(
    "stored", [{"station_id": "a"}, {"station_id": "a", "heard_s": 7, "peers": {"b": 0.5}, "added_later": [1]}]
)
def test_view_uses_the_stored_keys_and_the_defaults(database, stored):
    view = create_view_decoder(database, RoundState)(msgpack.packb(stored))
    record = unpack_record(RoundState, msgpack.packb(stored))
    assert {field.name: getattr(view, field.name) for field in fields(record)} == vars(record)


def test_view_has_nested_records_and_methods(database):
    entry = RosterEntry("Depot", SitePreset("Europe/Oslo"), b"id", 0, invite_expires_s=10)
    view = create_view_decoder(database, RosterEntry)(pack_record(entry))
    assert (view.site.timezone, view.has_open_invite(9), view.has_open_invite(10)) == ("Europe/Oslo", True, False)


@pytest.mark.parametrize("value", [b"\xc1", msgpack.packb({}), msgpack.packb({"station_id": 1}), b"\x81\xa1\xff"])
def test_invalid_value_is_reported_as_corruption(database, value):
    with pytest.raises(CorruptDataError, match="restore a backup"):
        create_view_decoder(database, RoundState)(value)
