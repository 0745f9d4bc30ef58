"""Model packages: zip files of a manifest, initial weights and ONNX graphs. Also lists the released packages."""

import gzip
import hashlib
import io
import json
import zipfile
import zlib
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from fedgame_edge.schema.messages import MAX_PACKAGE_BYTES
from fedgame_edge.schema.training import MAX_WEIGHTS, PACKAGE_FORMATS, Manifest
from fedgame_edge.util import serialization
from fedgame_edge.util.errors import InputError
from fedgame_edge.util.serialization import Vector

PEAK_LEVELS = (0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99)
RECENT_SLOTS = 24  # five-minute slots that a model reads, at any interval
SIGNAL_HOURS_BACK = 7 * 24 + 12  # a week for a signal's daily profile, plus 12 neighboring hours
SIGNAL_HOURS_AHEAD = 50 + 12
CALENDAR_DAYS_AHEAD = 2  # the `holiday` input ends this many days after the origin's date
INTERVALS_MIN = (5, 15, 30, 60)
REQUIRED_GRAPHS = ("forecast", "head", "gradient")
SHARED_WEIGHTS = "frozen"  # the frozen weights are stored once for the two graphs that hold them
SHIPPED_PACKAGE_DIRECTORY = Path(__file__).parent / "packages"
# The SHA-256 of each package that a release has shipped. A station runs any other only with the site's consent, because
# a package is a program that reads the load and determines the upload. Nothing that a fleet sends extends this set. A
# hash stays while its format is supported, even if its file is no longer shipped: fleets run a package for years, and
# new stations join them.
RELEASED_PACKAGE_HASHES = {
    "cc0c58d543944c9cd58f60c8eeef0b8aa5248afd5073d602c234184a747e15b5",  # 5 minutes
    "137d820b2ad7e4d6352dc5c153ff24eaccf7e673bed62bb6773f828bb37fec84",  # 15 minutes
    "7e49b9225addefa96720ce105eff3b42806b4f182baad780ce52c7cb516adc9f",  # 30 minutes
    "71f14cf6dd1ce9c19d956951f0776ebfe9976aa82acba6e2ab672fcc25336aed",  # 60 minutes
}


class Package:
    def __init__(self, data: bytes) -> None:
        if len(data) > MAX_PACKAGE_BYTES:
            raise InputError(f"the model package is over the limit of {MAX_PACKAGE_BYTES} bytes")
        self.data = data
        try:
            fields = json.loads(self.read_file("manifest.json"))
            if isinstance(fields, dict) and fields.get("format") not in PACKAGE_FORMATS:
                found = f"{fields.get('format')!r:.20}"
                raise ValueError(f"its format is version {found}, and this release runs version {PACKAGE_FORMATS[-1]}")
            self.manifest = serialization.build_record(Manifest, fields)
            self.weights: Vector = np.frombuffer(self.read_file("weights.f32"), "<f4").astype(np.float32)
            if not self.manifest.top_start < len(self.weights) <= MAX_WEIGHTS or not np.isfinite(self.weights).all():
                raise ValueError(f"it needs between 1 and {MAX_WEIGHTS} weights to train, all finite")
        except (ValueError, RecursionError) as error:
            raise InputError(f"unusable model package: {error}") from error

    @classmethod
    def assemble_package(cls, manifest: Manifest, weights: Vector, graphs: dict[str, bytes]) -> "Package":
        files = {
            "manifest.json": json.dumps(serialization.to_primitive(manifest)).encode(),
            "weights.f32": weights.astype("<f4").tobytes(),
        }
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in (files | {f"{name}.onnx": graph for name, graph in graphs.items()}).items():
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)  # undated, so reproducible
        return cls(buffer.getvalue())

    @classmethod
    def load_shipped(cls, interval_s: int) -> "Package":
        if interval_s / 60 not in INTERVALS_MIN:
            raise InputError(f"the edge recipe forecasts at 5, 15, 30 or 60 minutes, got {interval_s / 60:g}")
        directory = SHIPPED_PACKAGE_DIRECTORY / f"format-{PACKAGE_FORMATS[-1]}"
        return cls((directory / f"edge-{interval_s // 60}min.fgm").read_bytes())

    @cached_property
    def sha256(self) -> bytes:
        return hashlib.sha256(self.data).digest()

    @property
    def id(self) -> bytes:
        return self.sha256[:16]

    def read_graph(self, name: str) -> bytes:
        """Return the graph `name`. The frozen weights are appended to the forecast graph."""
        content = self.read_file(f"{name}.onnx")
        if name == "forecast":
            content += self.read_file(f"{SHARED_WEIGHTS}.onnx")
        return content

    def read_export_graph(self) -> bytes:
        """Return the graph that `export` writes, with the frozen weights.

        It contains the station's pre- and postprocessing, which change with a release while a fleet keeps its package.
        So a release ships its own version of this graph beside each of its packages.
        """
        path = get_shipped_paths().get(self.id)
        graph = gzip.decompress(get_export_graph_path(path).read_bytes()) if path else self.read_file("export.onnx")
        return graph + self.read_file(f"{SHARED_WEIGHTS}.onnx")

    def read_file(self, name: str) -> bytes:
        return read_archive_file(self.data, name)


def read_archive_file(package_data: bytes, name: str) -> bytes:
    try:
        with zipfile.ZipFile(io.BytesIO(package_data)) as archive, archive.open(name) as file:
            content = file.read(2 * MAX_PACKAGE_BYTES + 1)
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, RuntimeError, OSError, ValueError) as error:
        raise InputError(f"not a model package: {name} cannot be read") from error
    if len(content) > 2 * MAX_PACKAGE_BYTES:
        raise InputError(f"{name} unpacks to more than {2 * MAX_PACKAGE_BYTES} bytes")
    return content


def get_export_graph_path(package_path: Path) -> Path:
    return package_path.with_suffix(".export.onnx.gz")


@cache
def get_shipped_paths() -> dict[bytes, Path]:
    """Return the path of each shipped package, by package id."""
    return {Package(path.read_bytes()).id: path for path in SHIPPED_PACKAGE_DIRECTORY.rglob("*.fgm")}


def is_released(sha256: bytes) -> bool:
    return sha256.hex() in RELEASED_PACKAGE_HASHES
