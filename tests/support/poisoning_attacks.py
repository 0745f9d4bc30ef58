"""Model poisoning attacks by malicious stations in a simulated fleet."""

from dataclasses import replace

import numpy as np

from fedgame_edge.federation.core import StationCore

ATTACKS = {
    "reversed": lambda delta, rng: -delta,
    "reversed tenfold": lambda delta, rng: -10 * delta,
    "huge": lambda delta, rng: 90 * np.sign(delta),  # just below the rejection threshold
    "random": lambda delta, rng: rng.normal(0, 3 * delta.std(), len(delta)),
}


class PoisoningCore(StationCore):
    """Trains normally but uploads a forged head, reports maximum evidence and trust, and never stops early."""

    def __init__(self, honest, attack, seed):
        super().__init__(
            honest.learner, replace(honest.policy, early_stopping_rounds=honest.policy.quick_rounds), honest.progress
        )
        self.attack = attack
        self.rng = np.random.default_rng(seed)

    def begin_round(self, history, now_s, budget_used=0, warnings=()):
        super().begin_round(history, now_s)
        start = self.learner.model.package.weights
        forged = np.clip(start + self.attack(self.learner.get_local_head() - start, self.rng), -95, 95)
        report = replace(self.outbox, evidence_days=100_000, trust=1.0)
        self.queue_upload(forged.astype(np.float32), report, 0.1)


def install_attackers(backtest, names, attack):
    for seed, name in enumerate(names):
        station = backtest.stations[name]
        station.core = PoisoningCore(station.core, attack, seed)
