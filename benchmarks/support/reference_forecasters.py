"""The reference forecasters of the accuracy benchmark. Each returns [stations, origins, leads, 3] in kW."""

import os

import numpy as np

from fedgame_edge.schema.training import QUANTILE_LEVELS
from fedgame_edge.timeseries.load_series import DAY_S

CONTEXT_DAYS = 56
TRAINING_ROWS = 400_000


def forecast_chronos_2(loads_kw, grid, origins, horizon):
    """Zero-shot, with eight weeks of context or the 8,192 intervals that it can take."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import torch
    from chronos import Chronos2Pipeline

    # bfloat16 is several times as fast where the CPU has it, and far slower where it does not.
    dtype = torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
    pipeline = Chronos2Pipeline.from_pretrained("amazon/chronos-2", dtype=dtype)
    context, forecasts = min(8192, CONTEXT_DAYS * DAY_S // grid.interval_s), []
    for load_kw in loads_kw:
        windows = [torch.tensor(load_kw[origin - context : origin]) for origin in origins]
        quantiles = pipeline.predict_quantiles(windows, horizon, list(QUANTILE_LEVELS), batch_size=8)[0]
        forecasts.append(torch.cat(quantiles).float().numpy())
    return np.array(forecasts).clip(0)


def forecast_lightgbm_pooled(loads_kw, grid, origins, horizon):
    """One model of 250 trees for each quantile, trained on every station's raw load before the first origin."""
    import lightgbm

    rng, leads = np.random.default_rng(0), min(horizon, 12)
    rows, targets, tests, scales = [], [], [], []
    for load_kw in loads_kw:
        scales.append(scale := np.sqrt(np.mean(load_kw[: origins[0]] ** 2)) + 1e-6)
        past = rng.permutation(np.arange(14 * DAY_S // grid.interval_s, origins[0] - horizon + 1))
        past = past[: TRAINING_ROWS // leads // len(loads_kw)]
        lead = np.stack([rng.permutation(horizon)[:leads] for _ in past])
        rows.append(_build_features(load_kw / scale, grid, past, lead))
        targets.append((load_kw / scale)[past[:, None] + lead].ravel())
        tests.append(_build_features(load_kw / scale, grid, origins, np.tile(np.arange(horizon), (len(origins), 1))))
    data, tests = lightgbm.Dataset(np.concatenate(rows), np.concatenate(targets)), np.concatenate(tests)
    settings = {
        "objective": "quantile",
        "learning_rate": 0.05,
        "num_leaves": 63,
        "min_data_in_leaf": 100,
        "verbose": -1,
    }
    quantiles = [lightgbm.train(settings | {"alpha": level}, data, 250).predict(tests) for level in QUANTILE_LEVELS]
    quantiles = np.sort(np.stack(quantiles, -1)).clip(0).reshape(len(loads_kw), len(origins), horizon, 3)
    return quantiles * np.array(scales)[:, None, None, None]


def _build_features(load, grid, origins, lead):
    """Return the last 24 intervals, recent means and autocorrelations, and each target's calendar and profile."""
    per_day = DAY_S // grid.interval_s
    totals = np.cumsum(np.append(0, load), dtype=float)

    def compute_recent_mean(sums, length):
        return (sums[origins] - sums[np.maximum(origins - length, 0)]) / np.minimum(length, origins)

    shared = [load[origins - lag] for lag in range(1, 25)]
    shared += [compute_recent_mean(totals, length) for length in (per_day // 4, per_day, 7 * per_day, 28 * per_day)]
    squares = compute_recent_mean(np.cumsum(np.append(0, load**2), dtype=float), 28 * per_day) - shared[-1] ** 2 + 1e-6
    mean = shared[-1]
    for lag in (1, 3, per_day):
        products = np.cumsum(np.concatenate([np.zeros(lag + 1), load[lag:] * load[:-lag]]))
        shared.append((compute_recent_mean(products, 28 * per_day) - mean**2) / squares)

    target, ago = origins[:, None] + lead, np.arange(1, CONTEXT_DAYS + 1)
    weekday = ((grid.start_s + target * grid.interval_s) // DAY_S + 3) % 7
    index = target[..., None] - ago * per_day
    past, recency = load[np.maximum(index, 0)], (index >= 0) * 0.5 ** (ago / 21)
    per_target = [lead, target % per_day, weekday, weekday >= 5, past[..., 0], past[..., 6]]
    for is_similar in (1, ((weekday[..., None] - ago) % 7 >= 5) == (weekday[..., None] >= 5), ago % 7 == 0):
        weight = recency * is_similar / (recency * is_similar).sum(-1, keepdims=True)
        profile = (weight * past).sum(-1)
        per_target += [
            profile,
            np.sqrt((weight * (past - profile[..., None]) ** 2).sum(-1)),
            (weight * (past > 0.05)).sum(-1),
        ]
    columns = [np.broadcast_to(column[:, None], lead.shape) for column in shared] + per_target
    return np.stack(columns, -1, dtype=np.float32).reshape(lead.size, -1)
