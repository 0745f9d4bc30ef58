"""Populates a large fleet with the state that it has after months of daily rounds."""

import secrets
import time
from dataclasses import replace

import numpy as np

from benchmarks.support.clustered_heads import PACKAGE, generate_deltas
from benchmarks.support.load_generator import StationClient
from fedgame_coordinator.aggregators.game import Game
from fedgame_coordinator.rounds.participants import Admission
from fedgame_coordinator.rounds.signal_sync import SignalSyncHandler
from fedgame_coordinator.schema import WHOLE_FLEET, Cohort, RoundState, RoundSummary
from fedgame_coordinator.storage.forecast_totals import SharedForecastStore
from fedgame_coordinator.storage.signals import FleetSignalStore
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_coordinator.totals.site_forecasts import ReceivedForecast
from fedgame_edge.protocol import codecs
from fedgame_edge.schema.messages import RELEASE, Update, Upload
from fedgame_edge.schema.settings import DEFAULT_COARSENESS
from fedgame_edge.schema.signals import ContractRisks, SignalSyncRequest
from fedgame_edge.schema.training import PACKAGE_FORMATS
from fedgame_edge.timeseries.load_series import DAY_S
from tests.support import signals
from tests.support.synthetic_fleet import enroll_stations, generate_site_names

DISTINCT_HEADS = 2000
REVOKED_SHARE = 0.01
SEQ = 100


def save_shared_forecasts(store, station_ids, received_times_s):
    """Store a forecast with all details for each station. Nine sites in ten are at risk."""
    rng = np.random.default_rng(0)
    mean_kw, std_kw, deferrable_kwh = (rng.uniform(0, 20, count).astype("f4") for count in (320, 80, 48))
    forecasts = {}
    for station_id, at_s in zip(station_ids, received_times_s, strict=True):
        risks = ContractRisks(60, int(at_s // DAY_S) + 1, rng.integers(0, 1000, 3).tolist(), [-5000] * 3)
        hour = int(at_s // 3600) + 1
        forecasts[station_id] = ReceivedForecast(
            WHOLE_FLEET, at_s, hour, mean_kw, 15, std_kw, False, deferrable_kwh, risks
        )
    SharedForecastStore(store.database).save_forecasts(forecasts)


def populate_mature_fleet(store, count, client_count, curve):
    """Give `count` stations a head, gate, update, peers and shared forecast. Return `client_count` clients.

    Only the clients enroll with their own keys. The other roster entries are copies with different names and ids.
    """
    rng, names, roster = np.random.default_rng(0), generate_site_names(count), Roster(store)
    rng.shuffle(names)
    stations = enroll_stations(store, names[:client_count])
    ids = [station_id for station_id, _, _ in stations]
    ids += [secrets.token_hex(len(ids[0]) // 2) for _ in names[client_count:]]
    heads = PACKAGE.weights + generate_deltas(DISTINCT_HEADS)
    trained = heads + (heads - PACKAGE.weights) * rng.normal(0, 0.2, heads.shape).astype("f4")
    deltas = [codecs.encode_delta(new, old, DEFAULT_COARSENESS) for new, old in zip(trained, heads, strict=True)]

    now_s = time.time()
    upload_times_s = (now_s - DAY_S * rng.random(count)).tolist()
    entry = replace(roster.find_entry("name", names[0]), since_s=now_s - 99 * DAY_S)
    recent = [RoundSummary(number, now_s, 23, 0.012) for number in range(1, 101)]
    with store.database.transaction():
        for name, station_id in zip(names, ids, strict=True):
            roster.save_entry(replace(entry, name=name, station_id=station_id, token=secrets.token_bytes(32)))
        for _ in range(round(REVOKED_SHARE * count)):
            roster.revoke_key(secrets.token_hex(len(ids[0]) // 2), "the operator has revoked this station")
        states = (
            _make_round_state(
                ids[index],
                upload_times_s[index],
                heads[index % DISTINCT_HEADS],
                deltas[index % DISTINCT_HEADS],
                names,
                rng,
            )
            for index in range(count)
        )
        store.save_rounds(zip(names, states, strict=True), [(PACKAGE.id, Cohort(heads.mean(0), 100, recent, "game"))])
        save_shared_forecasts(store, ids, upload_times_s)

    request, pem_path, clients = _publish_signals(store, now_s), store.directory.with_name("client.pem"), []
    for number, (_, key, membership) in enumerate(stations):
        head, delta = heads[number % DISTINCT_HEADS], deltas[number % DISTINCT_HEADS]
        upload = Upload(
            SEQ + 1,
            PACKAGE.id,
            codecs.compute_digest(head),
            delta,
            90,
            0.7,
            0.01,
            6,
            RELEASE,
            list(PACKAGE_FORMATS),
            [],
        )
        clients.append(StationClient(key, membership, replace(upload, signal_request=request), curve, pem_path))
    return clients


def _make_round_state(station_id, upload_time_s, head, delta, names, rng):
    return RoundState(
        station_id,
        seq=SEQ,
        package=PACKAGE.id,
        head=head,
        evidence_days=90,
        trust=0.7,
        gain=round(rng.normal(0.012, 0.008), 3),
        budget_used=6,
        last_upload_s=upload_time_s,
        update=Update(SEQ, bytes(8), 100, delta, delta, 0.001, 0.7),
        gate=rng.standard_normal(2 * Game.width * Game.expert_count, "f4") / 10,
        peers={names[other]: 0.1 for other in rng.integers(len(names), size=3)},
        experts={"1": 0.4, "2": 0.3, "3": 0.2, "4": 0.1},
        rounds=SEQ,
        release=RELEASE,
        formats=list(PACKAGE_FORMATS),
        warnings=[],
    )


def _publish_signals(store, now_s):
    """Publish price and solar signals up to tomorrow. Return the request of a station that lacks their last day."""
    fleet_signals, start_s, days = FleetSignalStore(store), (int(now_s // DAY_S) - 180) * DAY_S, 182
    series = [signals.generate_prices(start_s, days), signals.generate_irradiance(start_s, days)]
    for signal in series:
        fleet_signals.publish_signal(signal.slice_by_time(start_s, signal.end_s - DAY_S), WHOLE_FLEET, now_s)
    handler = SignalSyncHandler(fleet_signals.load_published_series)
    handler.set_catalog(fleet_signals.load_catalog())
    admission = Admission("", "", b"", store.load_offers()[PACKAGE.id], now_s)
    response = handler.handle_request(admission, SignalSyncRequest(b"", {}), now_s)
    for signal in series:
        fleet_signals.publish_signal(signal, WHOLE_FLEET, now_s)
    return SignalSyncRequest(
        response.plan.compute_digest(),
        {segment.name: segment.cursor for segment in response.segments},
        shares_forecast=True,
    )
