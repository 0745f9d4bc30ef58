"""A live fleet whose roster a test edits directly, so that it can pass `Package` objects."""

import json

from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_edge.schema.enrollment import SitePreset
from fedgame_edge.service.dependency_wiring import StationComponents
from fedgame_edge.storage.state_directory import StateDirectory
from tests.support.live_fleet import LiveFleet


class InProcessFleet(LiveFleet):
    def create_invite(self, name, package=None, replacing=False):
        store = FleetStore(self.state)
        package_id = package and store.add_package(package)
        return Roster(store).create_invite(name, SitePreset("UTC"), package_id, 3600, replacing).to_text()

    def assign_package(self, name, package):
        store = FleetStore(self.state)
        Roster(store).assign_package(store.add_package(package), [name])

    def read_station_report(self, name):
        reports = json.loads(self.run_command("status", "--json").stdout)["stations"]
        return next(report for report in reports if report["name"] == name)


def read_head(state_directory):
    return StationComponents(StateDirectory(state_directory)).learners.load_learner().state.head
