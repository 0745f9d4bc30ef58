"""The generated files for an external broker. `make bench-cluster` runs RabbitMQ with them."""

import json
import re

import pytest
from cryptography import x509

from fedgame_coordinator.brokers import config_files
from fedgame_coordinator.pki.authority import CertificateAuthority
from fedgame_coordinator.service.fleet_setup import configure_external_broker, create_fleet
from fedgame_edge.model.package import Package
from fedgame_edge.protocol import crypto

NODES = ["mqtts://a.example.org", "mqtts://b.example.org"]


@pytest.fixture
def store(tmp_path):
    return create_fleet(
        tmp_path, Package.load_shipped(900), host="fleet.example.org", broker=configure_external_broker(NODES)
    )


def get_alternative_names(pem, name_type):
    names = crypto.load_certificate(pem).extensions.get_extension_for_class(x509.SubjectAlternativeName)
    return names.value.get_values_for_type(name_type)


def test_rabbitmq_restricts_each_certificate_to_its_own_topics(store):
    definitions = json.loads((store.directory / "broker/rabbitmq/fedgame/definitions.json").read_text())
    rules = {each["user"]: each for each in definitions["topic_permissions"]}
    assert rules.keys() == {each["name"] for each in definitions["users"]}  # a user with no rule may use every topic
    routing_keys = [
        f"{client_id}.{leaf}" for client_id in ("aa", "bb", "aaa", "*", "#") for leaf in ("up", "reply", "update", "#")
    ]

    def list_allowed_keys(client, access):
        pem = CertificateAuthority(store.authority_key).issue_client_certificate(
            client, crypto.encode_public_key_der(crypto.generate_private_key()), 1e9, "http://list"
        )
        (user,), (client_id,) = get_alternative_names(pem, x509.RFC822Name), get_alternative_names(pem, x509.DNSName)
        pattern = rules[user][access].replace("{client_id}", client_id)
        return [key for key in routing_keys if re.search(pattern, f"fedgame.{store.fleet_id}.{key}")]

    assert list_allowed_keys("aa", "write") == ["aa.up"] and list_allowed_keys("aa", "read") == [
        "aa.reply",
        "aa.update",
    ]
    assert list_allowed_keys("coordinator", "read") == ["*.up"] and "bb.update" in list_allowed_keys(
        "coordinator", "write"
    )


def test_node_key_is_not_valid_for_the_enrollment_listener(store):
    pem = (store.directory / "broker/rabbitmq/fedgame/server.pem").read_text()
    assert get_alternative_names(pem, x509.DNSName) == ["a.example.org", "b.example.org"]
    assert pem.partition("END CERTIFICATE")[2] not in (store.directory / "broker/server.pem").read_text()


def test_coordinator_certificate_is_reused_unless_it_is_corrupt(store):
    path = store.directory / "broker/coordinator.pem"
    original = path.read_bytes()
    config_files.write_broker_files(store)
    assert path.read_bytes() == original
    path.write_bytes(original[:300])
    config_files.write_broker_files(store)
    assert crypto.encode_public_key_der(crypto.load_private_key(path.read_bytes())) == crypto.encode_public_key_der(
        crypto.load_certificate(path.read_text())
    )
