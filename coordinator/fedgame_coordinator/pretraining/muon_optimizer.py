"""Muon (Jordan et al., 2024): momentum, with each weight matrix's update approximately orthogonalized.

torch's implementation uses bfloat16, which most CPUs multiply twenty times more slowly than float32.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

MOMENTUM = 0.95
WEIGHT_DECAY = 0.02


class Muon:
    def __init__(self, matrices: Sequence[Tensor]) -> None:
        self.matrices = matrices
        self.momenta = [torch.zeros_like(matrix) for matrix in matrices]

    @torch.no_grad()
    def step(self, learning_rate: Tensor) -> None:
        for matrix, momentum in zip(self.matrices, self.momenta, strict=True):
            if matrix.grad is None:
                continue
            momentum.lerp_(matrix.grad, 1 - MOMENTUM)
            update = _orthogonalize_matrix(matrix.grad.lerp(momentum, MOMENTUM))
            # Scaled to the size of Adam's updates, so that one rate suits both.
            scale = 0.2 * max(matrix.shape) ** 0.5
            matrix.addcmul_(update.add_(matrix, alpha=WEIGHT_DECAY / scale), learning_rate, value=-scale)


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Apply Newton-Schulz iterations, which bring every singular value near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(4):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix
