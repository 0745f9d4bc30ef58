import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from fedgame_coordinator.aggregators import attention, consensus_clipping
from fedgame_coordinator.aggregators.attention import Adam, mix_deltas
from fedgame_coordinator.aggregators.game import Game
from fedgame_coordinator.aggregators.interface import AggregatorState, Deltas


def make_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def make_deltas(u, self_weight=0.5):
    return Deltas(u, u, torch.full((len(u),), 1 / len(u)), torch.full((len(u),), self_weight), torch.arange(len(u)))


def compute_reference(game, u, encoder, bias, experts, expert_bias, gates, noise, self_weight):
    """Return the updates and the meta-loss by the paper's equations, one station, peer and expert at a time."""
    stations, updates, loss = range(len(u)), [], 0
    e = [u[i] @ encoder + bias for i in stations]
    for i in stations:
        h = e[i] @ gates[i][0] + noise[i] * functional.softplus(e[i] @ gates[i][1])
        top_experts = sorted(range(game.expert_count), key=lambda k: -h[k].item())[: game.top_k]
        c = {k: h[k].exp() / sum(h[other].exp() for other in top_experts) for k in top_experts}
        exp_scores = {}
        for j in stations:
            if j != i:
                s = [experts[k] @ torch.cat([e[j], e[i]]) + expert_bias[k] for k in range(game.expert_count)]
                exp_scores[j] = (sum(c[k] * s[k] for k in top_experts) / game.temperature).exp()
        p = self_weight * u[i] + (1 - self_weight) * sum(
            exp_scores[j] / sum(exp_scores.values()) * u[j] for j in exp_scores
        )
        loss += game.alpha * ((p - u[i]) ** 2).sum() + game.beta * (1 - p @ u[i] / (p.norm() * u[i].norm()))
        updates.append(p)
    return torch.stack(updates), loss / len(u)


def compute_reference_from_flat(game, u, shared, gates, noise, self_weight):
    """Add random values for the experts' e_i half and bias, which the optimized form omits."""
    encoder, bias, on_peer = game.unflatten_parameters(shared)
    on_self, expert_bias = (
        torch.randn(on_peer.shape, generator=make_generator(5)),
        torch.randn(game.expert_count, generator=make_generator(6)),
    )
    pairs = gates.view(len(u), 2, game.width, game.expert_count)
    return compute_reference(
        game, u, encoder, bias, torch.cat([on_peer, on_self], 1), expert_bias, pairs, noise, self_weight
    )


@pytest.mark.parametrize("stations", [2, 7])
def test_optimized_form_equals_reference_with_noise_and_gradients(stations):
    game = Game(width=4, expert_count=5, top_k=2, temperature=0.7, alpha=0.6, beta=1.3)
    u, rows = torch.randn(stations, 30, generator=make_generator()) / 5, torch.arange(stations)
    shared = torch.randn(36 * 4, generator=make_generator(1), requires_grad=True)
    gates = torch.randn(stations, 40, generator=make_generator(2), requires_grad=True)
    expected, expected_loss = compute_reference_from_flat(
        game, u, shared, gates, torch.randn(stations, 5, generator=make_generator(3)), 0.4
    )

    projections = game.project_features(shared, gates, u, u, torch.randn(stations, 5, generator=make_generator(3)))
    shares = game.compute_attention(projections, rows, rows, make_deltas(u))
    updates = mix_deltas(u, shares @ u, torch.full((stations,), 0.4))
    torch.testing.assert_close(updates, expected)
    gradients = (
        torch.autograd.grad(loss, [shared, gates]) for loss in (game.compute_meta_loss(updates, u), expected_loss)
    )
    torch.testing.assert_close(*gradients)


def test_aggregator_returns_reference_updates_for_its_trained_parameters():
    game, u = Game(meta_steps=5), torch.randn(6, 40, generator=make_generator())
    initial_state = AggregatorState(
        None, torch.randn(6, 2 * game.width * game.expert_count, generator=make_generator(1)) / 10
    )
    result, size = game(make_deltas(u), initial_state, make_generator()), u.norm(dim=1).mean()
    gates = result.state.per_station
    expected, _ = compute_reference_from_flat(
        game, u / size, result.state.shared, gates, torch.zeros(6, game.expert_count), 0.5
    )
    torch.testing.assert_close(result.updates, expected * size)


@pytest.mark.parametrize(("stations", "groups"), [(6, 2), (24, 4), (300, 6)])
@pytest.mark.parametrize("seed", range(3))
def test_attention_finds_synthetic_clusters(stations, groups, seed):
    generator, group = make_generator(seed), torch.arange(stations) % groups
    u = torch.randn(groups, 2000, generator=generator)[group] + 0.7 * torch.randn(stations, 2000, generator=generator)

    def compute_same_group_share(game):
        peers = game(make_deltas(u), AggregatorState(None, None), generator).peers[1]
        return (group[peers[:, 0]] == group).float().mean()

    assert compute_same_group_share(Game()) >= 0.95
    assert compute_same_group_share(Game(meta_steps=0)) <= 0.6


def test_fleet_of_one_keeps_its_delta_and_a_fleet_of_two_mixes():
    u = torch.randn(2, 10, generator=make_generator())
    torch.testing.assert_close(Game()(make_deltas(u[:1]), AggregatorState(None, None), make_generator()).updates, u[:1])
    torch.testing.assert_close(
        Game()(make_deltas(u, 0.8), AggregatorState(None, None), make_generator()).updates,
        0.8 * u + 0.2 * u.flip(0),
    )


@pytest.mark.parametrize("stations", [2, 3, 10])
def test_one_station_cannot_move_the_average_far(stations):
    u = functional.normalize(torch.randn(stations, 50, generator=make_generator()))
    u[0] *= 1e6
    weight = consensus_clipping.compute_station_weights(
        torch.tensor([1e5] + [200.0] * (stations - 1)), torch.zeros(stations)
    )
    assert consensus_clipping.clip_deltas(u, weight).norm(dim=1).max() <= 1.5001 and weight[0] == pytest.approx(
        1 / stations
    )


def test_weights_follow_evidence_and_age():
    weight = consensus_clipping.compute_station_weights(torch.tensor([60.0, 30, 60, 0]), torch.tensor([0.0, 0, 30, 0]))
    assert (weight / weight[0]).tolist() == pytest.approx([1, 0.5, 0.5, 0], abs=1e-3)
    assert math.isfinite(
        consensus_clipping.compute_station_weights(torch.zeros(3), torch.tensor([0, 1e6, -1e6])).log().sum()
    )


def test_sampled_training_finds_clusters_and_leaves_absent_gates_unchanged(monkeypatch):
    monkeypatch.setattr(attention, "MAX_PEERS", 500)
    generator, group = make_generator(), torch.arange(1500) % 6
    u = torch.randn(6, 1000, generator=generator)[group] + 0.7 * torch.randn(1500, 1000, generator=generator)
    result = Game()(replace(make_deltas(u), waiting=torch.arange(1400)), AggregatorState(None, None), generator)
    assert (group[result.peers[1][:, 0]] == group[:1400]).float().mean() > 0.95
    assert result.state.per_station.any(1).tolist() == [True] * 1400 + [False] * 100


def test_first_sampled_round_separates_correlated_groups():
    """The groups lie on a circle, so adjacent ones are similar. Most stations are outside the trained sample."""
    generator, group = make_generator(), torch.arange(1200) % 8
    angle = 2 * math.pi / 8 * group
    u = torch.stack([angle.cos(), angle.sin()], 1) @ torch.randn(2, 300, generator=generator)
    u += 0.5 * torch.randn(u.shape, generator=generator)
    peers = Game()(make_deltas(u), AggregatorState(None, None), generator).peers.rows
    assert (group[peers[:, 0]] == group).float().mean() > 0.97


def test_full_attention_reproduces_the_updates(monkeypatch):
    monkeypatch.setattr(attention, "MAX_PEERS", 5)
    u, waiting = torch.randn(9, 20, generator=make_generator()), torch.tensor([1, 4, 8])
    deltas = replace(make_deltas(u), waiting=waiting, needs_attention=True)
    result = Game(meta_steps=2)(deltas, AggregatorState(None, None), make_generator())
    torch.testing.assert_close(result.updates, (u[waiting] + result.attention @ u) / 2)
    assert result.attention.any(0).sum() == 5 and result.loss > 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_matches_cpu_updates_and_finds_clusters():
    group = torch.arange(601) % 6
    u = torch.randn(6, 2030, generator=make_generator())[group] + 0.7 * torch.randn(
        601, 2030, generator=make_generator(1)
    )
    tensors = {name: part.cuda() for name, part in vars(make_deltas(u)).items() if isinstance(part, torch.Tensor)}
    on_device = Deltas(**tensors)
    trained = Game()(on_device, AggregatorState(None, None), make_generator())
    assert trained.updates.is_cuda and (group[trained.peers[1][:, 0].cpu()] == group).float().mean() > 0.95
    state = AggregatorState(trained.state.shared.cpu(), trained.state.per_station.cpu())
    expected = Game(meta_steps=0)(make_deltas(u), state, make_generator()).updates
    torch.testing.assert_close(trained.updates.cpu(), expected, atol=1e-3, rtol=1e-3)


def test_clipping_keeps_a_minimum_norm_when_the_median_delta_is_zero():
    u = torch.stack([torch.zeros(100), torch.ones(100)])
    assert consensus_clipping.clip_deltas(u, torch.tensor([0.5, 0.5]))[1].mean() == pytest.approx(
        consensus_clipping.MIN_CLIP_RMS
    )


def test_adam_matches_torch_optimizer():
    start = torch.randn(4, 3, generator=make_generator())
    actual, expected = start.clone().requires_grad_(), start.clone().requires_grad_()
    optimizer, reference = Adam([actual], 0.02), torch.optim.Adam([expected], 0.02)
    for _ in range(5):
        optimizer.step((actual.T @ start).sin().sum())
        reference.zero_grad()
        (expected.T @ start).sin().sum().backward()
        reference.step()
    torch.testing.assert_close(actual, expected)
    assert (actual - start).abs().min() > 0.01


def test_untrained_station_attends_equally_to_all_peers():
    u = torch.tensor([[0.0, 0], [0.05, 0], [1, 1], [1, 0.9]])
    deltas = replace(make_deltas(u), peer_mask=torch.tensor([False, True, True, True]), features=u)
    shares = Game()(deltas, AggregatorState(None, None), make_generator()).peers.shares
    assert shares[0].tolist() == pytest.approx([1 / 3] * 3)
