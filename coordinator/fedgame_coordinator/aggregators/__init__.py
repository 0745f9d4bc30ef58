"""The federation methods, which compute a personalized update for each station from all stations' deltas."""

from fedgame_coordinator.aggregators.fedavg import FEDAVG
from fedgame_coordinator.aggregators.fedprox import FEDPROX
from fedgame_coordinator.aggregators.game import GAME
from fedgame_coordinator.aggregators.gat import GAT
from fedgame_coordinator.aggregators.graphsage import GRAPHSAGE
from fedgame_coordinator.aggregators.interface import AggregationResult, AggregatorState, Deltas, Method
from fedgame_coordinator.aggregators.pfedme import PFEDME

__all__ = ["METHODS", "AggregationResult", "AggregatorState", "Deltas", "Method"]

METHODS = {"game": GAME, "fedavg": FEDAVG, "fedprox": FEDPROX, "pfedme": PFEDME, "graphsage": GRAPHSAGE, "gat": GAT}
