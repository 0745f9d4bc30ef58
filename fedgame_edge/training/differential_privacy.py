"""Optional differential privacy: each upload is a clipped change plus Gaussian noise.

The change is relative to the last personalized head, which the coordinator sent and therefore knows. For any load, two
clipped changes differ by at most 2 * clip. So each upload is a Gaussian mechanism over the site's whole history, and
costs rho = 2 / noise_multiplier² of zero-concentrated differential privacy (Bun and Steinke, 2016). The costs add.
"""

import math
import secrets

import numpy as np

from fedgame_edge.schema.settings import Privacy
from fedgame_edge.util.serialization import Vector

DELTA = 1e-5


def clip_and_add_noise(privacy: Privacy, head: Vector, reference: Vector, seed: list[int] | None = None) -> Vector:
    change = head - reference
    change *= privacy.clip / max(privacy.clip, float(np.linalg.norm(change)))
    rng = np.random.default_rng(secrets.randbits(128) if seed is None else seed)
    noise = rng.normal(0, privacy.noise_multiplier * privacy.clip, len(head))
    return np.asarray(reference + change + noise, np.float32)


def compute_epsilon(rho: float) -> float:
    """Return the epsilon of the (epsilon, DELTA) guarantee that `rho` implies."""
    return rho + 2 * math.sqrt(rho * math.log(1 / DELTA))


def count_remaining_uploads(privacy: Privacy, spent_rho: float, max_epsilon: float) -> int:
    """Return the number of further uploads that keep epsilon within `max_epsilon`."""
    log_term = math.log(1 / DELTA)
    max_rho = (math.sqrt(log_term + max_epsilon) - math.sqrt(log_term)) ** 2  # the inverse of `compute_epsilon`
    return max(0, math.floor((max_rho - spent_rho) / privacy.rho))
