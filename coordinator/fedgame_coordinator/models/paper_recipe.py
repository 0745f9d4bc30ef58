"""The `paper` recipe: an LSTM with an MLP top, trained from scratch. The paper gives no sizes, so these are ours."""

import torch
from torch import Tensor, nn

from fedgame_coordinator.models.window import CHANNELS, WindowRecipe

WIDTH = 32


def build_quantile_top(horizon: int) -> nn.Sequential:
    last = nn.Linear(WIDTH, horizon * 3)
    with torch.no_grad():  # the initial quantiles are ordered and positive
        last.bias.copy_(torch.tensor([0.2, 0.7, 1.3]).repeat(horizon))
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), last, nn.Unflatten(1, (horizon, 3)))


class Lstm(nn.Module):
    def __init__(self, horizon: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(CHANNELS, WIDTH, batch_first=True)
        self.top = build_quantile_top(horizon)

    def forward(self, window: Tensor) -> Tensor:
        quantiles: Tensor = self.top(self.lstm(window)[0][:, -1])
        return quantiles


def build_paper_recipe(interval_s: int, horizon: int, seed: int = 0) -> WindowRecipe:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return WindowRecipe(Lstm(horizon), top_layers=("top",), interval_s=interval_s, horizon=horizon, name="paper")
