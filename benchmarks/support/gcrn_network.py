"""After GCRN (Seo et al., 2018), its first model: a first-order graph convolution at each time step, then an LSTM."""

import torch
from torch import nn

from fedgame_coordinator.models.paper_recipe import WIDTH, build_quantile_top
from fedgame_coordinator.models.window import CHANNELS


class Gcrn(nn.Module):
    def __init__(self, horizon):
        super().__init__()
        self.convolve, self.lstm = nn.Linear(2, 4), nn.LSTM(CHANNELS + 4, WIDTH, batch_first=True)
        self.top = build_quantile_top(horizon)

    def forward(self, window, neighbors):
        """`neighbors` is [batch, steps, count] of their scaled load."""
        hops = torch.cat([window[..., :1], neighbors.mean(-1, keepdim=True)], -1)
        return self.top(self.lstm(torch.cat([window, self.convolve(hops).tanh()], -1))[0][:, -1])
