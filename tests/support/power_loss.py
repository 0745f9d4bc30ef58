"""Simulates a power loss, in which a directory loses all or some of its unsynced writes."""

import os
import shutil
import subprocess
from pathlib import Path

SECTOR_BYTES = 512


def build_shim(directory):
    library = directory / "power_loss.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-w", "-o", library, Path(__file__).with_suffix(".c")], check=True)
    return library


class VolatileDirectory:
    def __init__(self, directory, shim):
        self.directory, self.synced_directory = directory.resolve(), directory.resolve().with_suffix(".synced")
        self.env = {
            "LD_PRELOAD": str(shim),
            "SYNCED_DIRECTORY": str(self.directory),
            "SYNCED_COPY": str(self.synced_directory),
        }
        self._sync_all()

    def _sync_all(self):
        shutil.rmtree(self.synced_directory, ignore_errors=True)
        self.synced_directory.mkdir()
        subprocess.run(["sync", *self.directory.iterdir(), self.directory], env=os.environ | self.env, check=True)

    def read_written_files(self):
        """Return each file's content by name, as a process kill leaves it."""
        return {path.name: path.read_bytes() for path in self.directory.iterdir() if path.is_file()}

    def read_synced_files(self):
        """Return only the synced names and content: the minimum that survives a power loss."""
        entries = (line.split(" ", 1) for line in (self.synced_directory / "names").read_text().splitlines())
        return {name: self._read_synced_content(file_id) for file_id, name in entries}

    def read_torn_files(self, rng):
        """Return the files with all new names persisted, but only a random subset of the unsynced sectors."""
        files = {}
        written = self.read_written_files()
        file_ids = subprocess.check_output(
            ["stat", "--format=%i-%.9W", *written], cwd=self.directory, text=True
        ).split()
        for (name, new), file_id in zip(written.items(), file_ids, strict=True):
            old = self._read_synced_content(file_id)
            size = rng.choice([len(old), len(new), rng.randint(min(len(old), len(new)), len(new))])
            content = bytearray(old[:size].ljust(size, b"\0"))
            for start in range(0, min(size, len(new)), SECTOR_BYTES):
                if rng.random() < 0.5:
                    end = min(start + SECTOR_BYTES, size, len(new))
                    content[start:end] = new[start:end]
            files[name] = bytes(content)
        return files

    def _read_synced_content(self, file_id):
        return (self.synced_directory / file_id).read_bytes() if (self.synced_directory / file_id).exists() else b""

    def simulate_power_loss(self, rng=None):
        """Discard unsynced data, or tear it with `rng`. All writers must have exited. Subdirectories are lost."""
        recreate_directory(self.directory, self.read_torn_files(rng) if rng else self.read_synced_files())
        self._sync_all()


def recreate_directory(directory, files):
    """Replace `directory` with one that contains only `files`."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(0o700)
    for name, content in files.items():
        (directory / name).write_bytes(content)
    return directory
