"""FedAvg over a network that also reads its neighbors' raw load, which a real station never shares.

The fleet files have no coordinates, so a station's neighbors are those whose training load correlates most with its
own.
"""

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedgame_coordinator.models.recipe import compute_pinball_loss
from fedgame_coordinator.models.window import extract_window
from fedgame_edge.schema.training import QUANTILE_LEVELS

NEIGHBOR_COUNT = 3
WINDOW = 24


def run_graph_fedavg(network_type, backtest, learning_rate):
    """Train on the data and budget of `backtest`. Return the forecasts, and a station's float32 bytes per round."""
    scenario, grid, first = backtest.scenario, backtest.grid, int(backtest.origins[0])
    plan, leads, context = scenario.plan, np.arange(scenario.horizon), backtest.model.manifest.context
    loads_kw = np.stack([load.kw for load in backtest.loads.values()])
    correlation = np.nan_to_num(np.corrcoef(loads_kw[:, :first]), nan=-1) - 9 * np.eye(len(loads_kw))
    neighbors = np.argsort(-correlation)[:, :NEIGHBOR_COUNT]

    rng = np.random.default_rng(scenario.seed)
    oldest = max(WINDOW, first - plan.history_days * 86_400 // grid.interval_s)
    past = rng.permutation(np.arange(oldest, first - scenario.horizon + 1))[: plan.max_origins]
    origins = np.concatenate([past, backtest.origins])
    origin_s, windows, scales_kw = torch.from_numpy(grid.start_s + origins * grid.interval_s), [], []
    for load_kw in loads_kw:
        padded = np.lib.stride_tricks.sliding_window_view(
            np.pad(load_kw, (context, 0), constant_values=np.nan), context
        )
        window, scale_kw = extract_window(torch.from_numpy(padded[origins]), origin_s, WINDOW, grid.interval_s)
        windows.append(window), scales_kw.append(scale_kw)

    torch.manual_seed(scenario.seed)
    network = network_type(scenario.horizon)

    def predict(station, rows):
        return network(
            windows[station][rows], torch.stack([windows[other][rows, :, 0] for other in neighbors[station]], -1)
        )

    consensus = parameters_to_vector(network.parameters()).detach()
    for _ in range(scenario.policy.quick_rounds):
        trained = []
        for station, load_kw in enumerate(loads_kw):
            vector_to_parameters(consensus.clone(), network.parameters())
            optimizer = torch.optim.Adam(network.parameters(), learning_rate, betas=(0.9, 0.99), fused=True)
            for rows in rng.integers(len(past), size=(plan.steps, plan.batch_origins)):
                actual = torch.from_numpy(load_kw[past[rows, None] + leads]) / scales_kw[station][rows]
                optimizer.zero_grad()
                compute_pinball_loss(predict(station, rows), actual, QUANTILE_LEVELS).mean().backward()
                optimizer.step()
            trained.append(parameters_to_vector(network.parameters()).detach())
        consensus = torch.stack(trained).mean(0)

    vector_to_parameters(consensus, network.parameters())
    test, forecasts = slice(len(past), None), {}
    with torch.no_grad():
        for station, name in enumerate(backtest.loads):
            quantiles_kw = predict(station, test).relu().sort().values * scales_kw[station][test, None]
            forecasts[name] = [(backtest.origins, quantiles_kw.numpy())]
    return forecasts, 8 * len(consensus)
