"""Runs a live source against a fake recorder, so that a test sees exactly what the source reported."""

import threading
from contextlib import contextmanager

from fedgame_edge.ingest.sources.source import create_source


class FakeRecorder:
    def __init__(self, checkpoints):
        self.lock = threading.RLock()
        self.checkpoints = checkpoints
        self.readings = []
        self.events = []
        self.legacy_names = set()
        self.problems = []
        self.retired = []

    def record_reading(self, reading, source, legacy_name=None):
        self.legacy_names.add(legacy_name)
        self.readings.append(reading)

    def record_events(self, events, source, legacy_name=None):
        self.events += events

    def report_problem(self, source, problem, remedy="", duration_s=0):
        self.problems.append(problem)

    def retire_meter(self, source, meter, legacy_name=None):
        self.retired.append(meter)

    def get_checkpoint(self, name, checkpoint_type):
        return self.checkpoints.setdefault(name, checkpoint_type())

    def list_values(self):
        return [(reading.meter, reading.kind, round(reading.value, 5)) for reading in list(self.readings)]


@contextmanager
def run_source(url, checkpoints=None):
    recorder = FakeRecorder({} if checkpoints is None else checkpoints)
    stop = threading.Event()
    thread = threading.Thread(target=create_source(url, "UTC").run, args=[recorder, stop])
    thread.start()
    try:
        yield recorder
    finally:
        stop.set()
        thread.join()
