"""Runs EMHASS's web server on loopback, in its own environment: serve_emhass.py DIRECTORY PORT ZONE STEP_MIN"""

import asyncio
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import loopback_only  # noqa: F401

directory, port, zone, step_min = Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4])


class HomeAssistantStub(BaseHTTPRequestHandler):
    """Serves the home's settings, which is all that EMHASS requests when the load is given."""

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"time_zone": zone, "currency": "EUR", "unit_system": {}}).encode())


stub_server = HTTPServer(("127.0.0.1", 0), HomeAssistantStub)
threading.Thread(target=stub_server.serve_forever, daemon=True).start()
secrets = {
    "hass_url": f"http://127.0.0.1:{stub_server.server_port}/",
    "long_lived_token": "unused",
    "time_zone": zone,
    "server_ip": "127.0.0.1",
}
config = {"maximum_power_from_grid": 1_000_000, "optimization_time_step": step_min, "set_use_pv": False}
(directory / "secrets_emhass.yaml").write_text(json.dumps(secrets))
(directory / "config.json").write_text(json.dumps(config))
(directory / "data").mkdir()
os.environ.update(
    PORT=port,
    DATA_PATH=str(directory / "data"),
    CONFIG_PATH=str(directory / "config.json"),
    SECRETS_PATH=str(directory / "secrets_emhass.yaml"),
    OPTIONS_PATH=str(directory / "options.json"),
    LEGACY_CONFIG_PATH=str(directory / "config_emhass.yaml"),
)

from emhass import web_server  # noqa: E402  (it reads the environment on import)

del sys.argv[1:]
asyncio.run(web_server.main())
