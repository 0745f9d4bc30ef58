"""After PAG (Qu et al., 2023): graph attention at each time step, an LSTM, and attention over its past states.

The original also reads prices and pre-trains on their elasticity. The fleet files have no prices.
"""

import torch
from torch import nn
from torch.nn import functional

from fedgame_coordinator.models.paper_recipe import WIDTH, build_quantile_top
from fedgame_coordinator.models.window import CHANNELS


class Pag(nn.Module):
    def __init__(self, horizon):
        super().__init__()
        self.embed, self.score_source, self.score_neighbor = nn.Linear(1, 4), nn.Linear(4, 1), nn.Linear(4, 1)
        self.lstm, self.query = nn.LSTM(CHANNELS + 4, WIDTH, batch_first=True), nn.Linear(WIDTH, WIDTH)
        self.top = build_quantile_top(horizon)

    def forward(self, window, neighbors):
        """`neighbors` is [batch, steps, count] of their scaled load."""
        nodes = self.embed(torch.cat([window[..., :1], neighbors], -1)[..., None])
        attention = functional.leaky_relu(self.score_source(nodes[:, :, :1]) + self.score_neighbor(nodes), 0.2).softmax(
            2
        )
        states = self.lstm(torch.cat([window, (attention * nodes).sum(2)], -1))[0]
        relevance = (states @ self.query(states[:, -1])[..., None]).sigmoid()
        return self.top(states[:, -1] + (relevance * states).mean(1))
