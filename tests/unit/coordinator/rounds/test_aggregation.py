from dataclasses import replace

import numpy as np
import pytest
import torch

from fedgame_coordinator.aggregators import METHODS
from fedgame_coordinator.aggregators.game import GAME, Game
from fedgame_coordinator.rounds import aggregation
from fedgame_coordinator.rounds.head_features import get_feature_extractor
from fedgame_coordinator.rounds.participants import MAX_ABSENT_PARTICIPANTS, CohortIndex, IndexEntry
from fedgame_coordinator.schema import Cohort, RoundState
from fedgame_coordinator.util import torch_device
from fedgame_coordinator.util.torch_device import CPU
from fedgame_edge.model.onnx_session import Model, build_personal_vector
from fedgame_edge.model.package import Package
from fedgame_edge.protocol import codecs
from tests.support.emulated_device import DEVICE, EmulatedDevice
from tests.support.fault_schedules import make_graphless_package

SMALL_PACKAGE = make_graphless_package(40)


def make_round_states(package, deltas, waiting):
    return {
        str(row): RoundState(
            "", head=package.weights + delta, evidence_days=90, waiting_since_s=0 if row < waiting else None
        )
        for row, delta in enumerate(deltas.astype(np.float32))
    }


def run_round(package, states, method="game", cohort=None, absent_weight=1, coarseness=0, device=CPU):
    cohort = cohort or Cohort(package.weights)
    generator = torch.Generator().manual_seed(0)
    method = METHODS[method] if isinstance(method, str) else method
    return cohort, aggregation.close_round(
        cohort, states, package, method, coarseness, 0, generator, absent_weight, device
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("package", "count"), [(Package.load_shipped(3600), 5), (make_graphless_package(300), 530)])
def test_round_on_a_second_device_equals_the_round_on_the_cpu(method, package, count):
    deltas = np.random.default_rng(0).normal(0, 0.05, (count, len(package.weights)))
    deltas[-1] = 0  # an untrained head
    method = METHODS[method]
    if getattr(method.aggregator, "meta_steps", 0):
        method = replace(method, aggregator=replace(method.aggregator, meta_steps=2))

    def run_two_rounds(device):
        states = make_round_states(package, deltas, waiting=3)
        cohort, _ = run_round(package, states, method, device=device)
        states["0"].waiting_since_s = 0
        return run_round(package, states, method, cohort, coarseness=1, device=device)[1]

    expected = run_two_rounds(CPU)
    with EmulatedDevice():
        assert run_two_rounds(DEVICE) == expected


def test_transfer_count_depends_on_neither_the_station_count_nor_the_steps():
    package = Package.load_shipped(3600)

    def count_transfers(station_count, meta_steps):
        method = replace(GAME, aggregator=Game(meta_steps=meta_steps, sample_size=16))
        deltas = np.random.default_rng(0).normal(0, 0.05, (station_count, len(package.weights)))
        states = make_round_states(package, deltas, waiting=station_count)
        with EmulatedDevice() as device:
            aggregation.close_round(
                Cohort(package.weights), states, package, method, 1, 0, torch.Generator(), 1, DEVICE
            )
        return device.transfer_count

    count_transfers(2, 1)  # may transfer the cached feature extractor
    assert 0 < count_transfers(20, 1) == count_transfers(200, 3) <= 32


def test_round_depends_on_neither_the_batch_size_nor_the_thread_count(monkeypatch):
    package, method = Package.load_shipped(3600), replace(GAME, aggregator=Game(meta_steps=7, sample_size=16))
    deltas = np.random.default_rng(0).normal(0, 0.05, (90, len(package.weights)))

    def compute_heads():
        states = make_round_states(package, deltas, waiting=80)
        updates = run_round(package, states, method)[1]
        return [codecs.decode_delta(update.personal, states[name].head) for name, update in updates.items()]

    expected = compute_heads()
    monkeypatch.setattr(torch_device, "CPU_BATCH_ROWS", 13)
    torch.set_num_threads(3)
    try:
        np.testing.assert_allclose(compute_heads(), expected, atol=1e-4)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)


def test_emulated_device_rejects_mixed_devices():
    with EmulatedDevice(), pytest.raises(RuntimeError, match="two devices"):
        torch.add(2 * torch.ones(2, device=DEVICE), torch.ones(2))


@pytest.mark.parametrize("with_signals", [True, False])
def test_batched_features_equal_those_from_the_package_graph(with_signals):
    """The deltas are large enough that quantiles cross, and reach the floor."""
    package, rng = Package.load_shipped(3600), np.random.default_rng(0)
    model, extractor = Model(package), get_feature_extractor(package, CPU)
    is_signal = np.arange(len(package.weights))[::-1] < model.manifest.signals * model.manifest.weights_per_signal
    changes = rng.normal(0, 0.2, (9, len(package.weights))).astype(np.float32) * (with_signals | ~is_signal)
    consensus, deltas = package.weights + changes[0], changes[1:]

    def predict_p90_kw(head):
        return model.run_head(build_personal_vector(head, 1), extractor.batch)[..., 2]

    p90_kw = np.stack([predict_p90_kw(consensus + delta * (is_signal == with_signals)) for delta in deltas])
    expected = ((p90_kw - predict_p90_kw(consensus)) / extractor.width_kw).reshape(len(deltas), -1)
    actual = extractor.compute_features(torch.from_numpy(consensus), torch.from_numpy(deltas))
    assert expected.std() > 0.1
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("coarseness", [0, 0.01, 1 / 3, 2])
def test_batched_coding_equals_the_station_codec(coarseness):
    rng = np.random.default_rng(0)
    references = rng.standard_normal((300, 600), np.float32)
    is_changed = np.arange(600) < 2 * np.arange(300)[:, None]  # from no weight to nearly all
    weights = references + rng.standard_normal(references.shape, np.float32) * is_changed
    encoded, decoded = aggregation.encode_deltas(torch.from_numpy(weights), torch.from_numpy(references), coarseness)
    assert encoded == [codecs.encode_delta(*pair, coarseness) for pair in zip(weights, references, strict=True)]
    np.testing.assert_array_equal(decoded, list(map(codecs.decode_delta, encoded, references)))


def test_sampled_round_estimates_the_consensus_of_the_whole_fleet():
    """A tenth of the fleet uploads large deltas in this round, and must have a tenth of the weight."""
    count, waiting = 5000, 500
    deltas = np.random.default_rng(0).normal(0, 0.001, (count, len(SMALL_PACKAGE.weights)))
    deltas[:waiting] += 0.005
    states = make_round_states(SMALL_PACKAGE, deltas, waiting)
    index = CohortIndex()
    for name, state in states.items():
        index.add_station(name, IndexEntry(SMALL_PACKAGE.id, 0, True, state.waiting_since_s))
    names, absent_weight = index.sample_participants(0)
    assert len(set(names)) == waiting + MAX_ABSENT_PARTICIPANTS and names != index.sample_participants(1).names
    cohort, updates = run_round(SMALL_PACKAGE, {name: states[name] for name in names}, absent_weight=absent_weight)
    assert len(updates) == waiting
    np.testing.assert_allclose(cohort.consensus - SMALL_PACKAGE.weights, deltas.mean(0), atol=2e-4)


@pytest.mark.parametrize("method", ["game", "gat", "graphsage"])
def test_station_whose_only_peer_is_untrained_keeps_its_head(method):
    deltas = np.stack([np.full(40, 0.005), np.zeros(40)])
    states = make_round_states(SMALL_PACKAGE, deltas, waiting=2)
    _, updates = run_round(SMALL_PACKAGE, states, method)
    for name, state in states.items():
        np.testing.assert_allclose(codecs.decode_delta(updates[name].personal, state.head), states["0"].head, atol=1e-6)
    assert states["0"].peers == {} and states["1"].peers == {"0": 1}


def test_unchanged_weights_add_almost_no_bytes():
    changed = np.random.default_rng(0).normal(0, 1, 1500).astype(np.float32)
    padded = np.pad(changed, (0, 1700))
    encoded = codecs.encode_delta(padded, np.zeros_like(padded), 1)
    assert len(encoded) < 1.1 * len(codecs.encode_delta(changed, np.zeros_like(changed), 1))
    assert np.abs(codecs.decode_delta(encoded, np.zeros_like(padded)) - padded).max() < 0.6
