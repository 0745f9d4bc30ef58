"""Validation of the options with which a fleet is created."""

import pytest

from fedgame_coordinator.service.fleet_setup import configure_external_broker, create_fleet
from fedgame_edge.model.package import Package
from fedgame_edge.util.errors import InputError


@pytest.mark.parametrize("options", [{"host": "a\nlistener 1"}, {"host": "::1%\nx"}, {"listen": "0.0.0.0"}])
def test_invalid_address_is_rejected_before_any_file_is_created(tmp_path, options):
    with pytest.raises(InputError, match="--host"):
        create_fleet(tmp_path / "fleet", Package.load_shipped(900), **options)
    assert not (tmp_path / "fleet").exists()


@pytest.mark.parametrize(
    ("urls", "options", "reason"),
    [
        (["mqtts://a", "wss://b"], {}, "may differ only"),
        (["mqtt://127.0.0.1", "mqtt://b"], {}, "plain text"),
        ([f"mqtts://node{number}" for number in range(17)], {}, "at most 16"),
        (["mqtt://127.0.0.1"], {"alpn": "mqtt"}, "with TLS"),
        (["mqtts://a"], {"alpn": "é"}, "protocol's name"),
        (["mqtts://a"], {"messages_per_s": float("nan")}, "at least 1"),
        (["mqtts://a"], {"messages_per_s": -1}, "at least 1"),
    ],
)
def test_invalid_broker_options_are_rejected(urls, options, reason):
    with pytest.raises(InputError, match=reason):
        configure_external_broker(urls, **options)
