"""Compares a package's graphs with the torch recipe that it was exported from."""

import numpy as np
import pytest
import torch

from fedgame_coordinator.models.features import ModelInputs
from fedgame_edge.model.onnx_session import Model, build_personal_vector
from fedgame_edge.model.package import (
    RECENT_SLOTS,
    SIGNAL_HOURS_AHEAD,
    SIGNAL_HOURS_BACK,
)
from tests.support.live_fleet import simulate_recent_load


def add_gaps(rng, values):
    return np.where(rng.random(values.shape) < 0.1, np.nan, values).astype(np.float32)


def assert_graphs_match_torch(recipe, package):
    model, rng = Model(package), np.random.default_rng(0)
    initial_weights = recipe.requires_grad_(False).get_initial_weights()
    np.testing.assert_array_equal(package.weights, initial_weights)
    weights = initial_weights + torch.from_numpy(rng.normal(0, 0.05, len(initial_weights)).astype(np.float32))
    personal = build_personal_vector(weights.numpy(), 0.7, np.array([-0.1, 0.05, 0.1], np.float32))
    for origin_count, lead_count in ((1, 1), (3, 20)):
        load_kw = np.stack(
            [simulate_recent_load(seed, 56, "rapid hub").kw[-recipe.context :] - seed for seed in range(origin_count)]
        )
        raw = {
            "load_kw": add_gaps(rng, load_kw),
            "origin_s": rng.integers(400_000, 500_000, origin_count) * 3600,
            "lead": rng.integers(0, recipe.horizon, (origin_count, lead_count)),
            "holiday": (rng.random((origin_count, recipe.calendar_days)) < 0.2).astype(np.float32),
            "recent_kw": add_gaps(rng, rng.uniform(0, 40, (origin_count, RECENT_SLOTS))),
            "latest_kw": add_gaps(rng, rng.uniform(0, 40, origin_count)),
            "elapsed": np.zeros(origin_count, np.float32),
        }
        inputs = ModelInputs(*map(torch.from_numpy, raw.values()))
        features, days_kw = recipe.encode_inputs(inputs)
        encoded = model.encode_inputs(raw)
        np.testing.assert_allclose(encoded.features, features, rtol=1e-3, atol=1e-3)
        np.testing.assert_allclose(encoded.bounds_kw, recipe.compute_bounds_kw(features), rtol=1e-4)
        if days_kw is not None:
            np.testing.assert_allclose(encoded.days_kw, days_kw, rtol=1e-3, atol=1e-2)

        actual_kw = np.where(np.arange(lead_count) == 2, np.nan, rng.uniform(0, 40, (origin_count, lead_count))).astype(
            np.float32
        )
        batch = {"features": features.numpy(), "lead": raw["lead"], "actual_kw": actual_kw}
        signal_features = None
        if recipe.signals:
            signals = add_gaps(rng, rng.random((origin_count, recipe.signals, SIGNAL_HOURS_BACK + SIGNAL_HOURS_AHEAD)))
            signal_features = recipe.encode_signals(torch.from_numpy(signals), inputs.origin_s, inputs.lead)
            np.testing.assert_allclose(model.encode_signals(signals, raw), signal_features, atol=1e-4)
            batch["signal_features"] = signal_features.numpy()
        expected_kw = recipe.predict_intervals(
            torch.from_numpy(personal), initial_weights, features, inputs.lead, signal_features
        )
        np.testing.assert_allclose(model.run_head(personal, batch), expected_kw, rtol=1e-4, atol=1e-3)

        tracked = weights.clone().requires_grad_()
        loss = recipe.compute_loss(tracked, features, inputs.lead, signal_features, torch.from_numpy(actual_kw))
        loss.backward()
        graph_loss, gradient = model.compute_loss_and_gradient(weights.numpy(), batch)
        assert graph_loss == pytest.approx(loss.item(), rel=1e-4) and np.abs(gradient).max() > 1e-3
        np.testing.assert_allclose(gradient, tracked.grad, rtol=1e-3, atol=1e-4)
