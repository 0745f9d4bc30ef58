"""Clients of a station's command, HTTP server and MQTT messages."""

import csv
import io
import json
import urllib.error
import urllib.request
from contextlib import closing

from typer.testing import CliRunner

from fedgame_cli.main import app
from fedgame_edge.schema.enrollment import Broker
from fedgame_edge.transport.mqtt_client import MqttClient


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def fetch_text(port, target):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}{target}", timeout=60) as response:
        return response.read().decode()


class MqttSubscriber:
    """Keeps the last message of each topic on a site's broker."""

    def __init__(self, stack, port, client_id="home"):
        self._client = stack.enter_context(closing(MqttClient(Broker("mqtt", "127.0.0.1", port), client_id, None, 30)))
        self._client.connect(["#"])
        self._payloads = {}

    def read_payloads(self):
        while message := self._client.receive_message(0.02):
            self._payloads[message.topic] = message.payload
        return self._payloads

    def read_json(self, topic_suffix):
        payloads = self.read_payloads()
        return {topic: json.loads(text) for topic, text in payloads.items() if topic.endswith(topic_suffix) and text}
