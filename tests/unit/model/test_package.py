"""Validation of model packages, and the set of released packages, which a station runs without the site's consent."""

import hashlib
import json
import zipfile
from io import BytesIO

import numpy as np
import pytest

from fedgame_edge.model.onnx_session import Model
from fedgame_edge.model.package import (
    INTERVALS_MIN,
    RELEASED_PACKAGE_HASHES,
    REQUIRED_GRAPHS,
    SHIPPED_PACKAGE_DIRECTORY,
    Package,
    is_released,
)
from fedgame_edge.util.errors import InputError

# Fleets run these for years. Add each newly shipped package, and remove none while its format is supported.
PUBLISHED_PACKAGE_IDS = {"cc0c58d54394", "137d820b2ad7", "7e49b9225add", "71f14cf6dd1c"}


def test_every_shipped_package_is_released():
    digests = [hashlib.sha256(path.read_bytes()).digest() for path in SHIPPED_PACKAGE_DIRECTORY.rglob("*.fgm")]
    assert len(digests) == 4 and all(map(is_released, digests))
    assert not is_released(digests[0][:16] + bytes(16))


def test_no_published_package_is_removed():
    assert {digest[:12] for digest in RELEASED_PACKAGE_HASHES} == PUBLISHED_PACKAGE_IDS


def repack(**files):
    buffer = BytesIO()
    with zipfile.ZipFile(BytesIO(Package.load_shipped(3600).data)) as source, zipfile.ZipFile(buffer, "w") as target:
        for name in source.namelist():
            target.writestr(name, files.get(name.partition(".")[0], source.read(name)))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"manifest": json.dumps({"format": 7})}, "format is version 7"),
        ({"manifest": "[" * 100_000}, "unusable"),
        ({"weights": np.full(5, np.nan, "<f4").tobytes()}, "finite"),
        ({"weights": bytes(40)}, "does not run"),
        ({"gradient": b"junk"}, "does not load"),
    ],
)
def test_invalid_package_error_names_the_cause(files, reason):
    with pytest.raises(InputError, match=reason):
        Model(Package(repack(**files))).validate_graphs()


@pytest.mark.parametrize("interval_min", INTERVALS_MIN)
def test_shipped_package_is_small_valid_and_free_of_paths(interval_min):
    package = Package.load_shipped(interval_min * 60)
    Model(package).validate_graphs()
    assert len(package.data) < 2_000_000 and not package.manifest.uploads_whole_model
    assert not any(b".py" in package.read_graph(name) for name in (*REQUIRED_GRAPHS, "signals", "export"))
