"""FedProx (Li et al., 2020): FedAvg, with the proximal term in each station's training."""

from dataclasses import replace

from fedgame_coordinator.aggregators.fedavg import FEDAVG

FEDPROX = replace(FEDAVG, mu=0.01)
