"""Puts the `holidays` library into the wheel as a zip archive.

Installed as a dependency it takes 16 MB of a gateway's flash, with translations of holiday names that a station never
shows. Without them, and compressed, it takes about 1 MB.
"""

import tempfile
import zipfile
from importlib.metadata import files
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class HolidaysBuildHook(BuildHookInterface):
    def initialize(self, version, build_data):
        self._directory = tempfile.TemporaryDirectory()
        archive_path = Path(self._directory.name, "holidays.zip")
        with zipfile.ZipFile(archive_path, "w") as archive:
            for file in sorted(files("holidays")):
                if file.suffix == ".py" or file.name == "METADATA" or "licenses" in file.parts:
                    # The default ZipInfo has a fixed date, which keeps the wheel reproducible.
                    archive.writestr(zipfile.ZipInfo(str(file)), file.read_binary(), zipfile.ZIP_DEFLATED)
        if version == "editable":  # the package is imported from the source tree, where git ignores the archive
            Path(self.root, "fedgame_edge/holidays.zip").write_bytes(archive_path.read_bytes())
        else:
            build_data["force_include"][str(archive_path)] = "fedgame_edge/holidays.zip"

    def finalize(self, version, build_data, artifact_path):
        self._directory.cleanup()
