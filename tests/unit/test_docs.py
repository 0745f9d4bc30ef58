"""Checks the manual's examples, test vectors and links."""

import hashlib
import hmac
import json
import os
import re
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest

from fedgame_edge import Station
from fedgame_edge.ingest.sources.source import create_source
from fedgame_edge.protocol import codecs, messages
from fedgame_edge.protocol.enrollment import Invite
from tests.support.doc_examples import find_example, parse_command_line
from tests.support.live_fleet import LiveFleet, run_cli
from tests.support.targets import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_sdk_example_runs(tmp_path):
    with LiveFleet(tmp_path) as fleet:
        env = os.environ | {"FEDGAME_INVITE": fleet.create_invite("a")}
        output = subprocess.check_output(
            [sys.executable, "-c", find_example("sdk.md", "import os")], cwd=tmp_path, env=env
        )
    assert output.split()[-1] == b"False"  # a current reading is not stale
    assert Station(tmp_path / "state").status().name == "a"


def test_settings_example_is_accepted(tmp_path):
    (tmp_path / "edge.toml").write_text(find_example("command-line.md", "[join]"))
    assert "cellular" in run_cli("--config", tmp_path / "edge.toml", "profiles").stdout


def test_protocol_vectors_match_the_code_and_the_documented_format():
    vectors = json.loads(find_example("protocol.md", '"digest"'))
    key, delta, upload, receipt = (bytes.fromhex(vectors[name]) for name in ("key", "delta", "upload", "receipt"))
    decoded = codecs.decode_delta(delta, np.array(vectors["reference"], "f4"))
    assert decoded.tolist() == vectors["decoded"] and messages.decode_message(upload, key, "up").delta == delta
    assert messages.encode_message(messages.decode_message(upload, key, "up"), key, "up") == upload
    assert messages.decode_message(receipt, key, "down").head == codecs.compute_digest(decoded)
    assert Invite.parse_invite(vectors["invite"]).token == key[16:]

    step, counts = struct.unpack("<f", delta[:4])[0], struct.unpack("4b", zlib.decompress(delta[4:], -15))
    assert [weight + count * step for weight, count in zip(vectors["reference"], counts, strict=True)] == vectors[
        "decoded"
    ]
    assert hashlib.sha256(struct.pack("<4f", *vectors["decoded"])).hexdigest()[:16] == vectors["digest"]
    assert hmac.digest(key, b"up" + upload[:-16], "sha256")[:16] == upload[-16:]


def test_every_command_in_the_manual_parses():
    lines = [line for page in PAGES for line in re.findall(r"^fedgame-edge (.+)", page.read_text(), re.MULTILINE)]
    assert len(lines) > 10
    for line in lines:
        parse_command_line(line)


def test_every_source_in_the_manual_is_accepted():
    urls = re.findall(r"^\| `(\w+:[^`]*)` \|", (ROOT / "docs/meters.md").read_text(), re.MULTILINE)
    assert len([create_source(url, "UTC") for url in urls]) >= 7


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
