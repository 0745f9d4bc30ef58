"""Keeps the literals of the model's code on the device. Copying one from the host waits for all queued kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class ConstantCache(TorchFunctionMode):
    """While active, caches the result of `torch.tensor`, and each list that indexes a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self._constants: dict[str, Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.tensor:
            return self._get_constant(*args, **kwargs or {})
        if func is Tensor.__getitem__ and isinstance(args[1], tuple):
            values, indices = args
            args = (
                values,
                tuple(
                    self._get_constant(index, device=values.device) if isinstance(index, list) else index
                    for index in indices
                ),
            )
        return func(*args, **kwargs or {})

    def _get_constant(self, literal: object, **options: Any) -> Tensor:
        key = repr((literal, options))
        if key not in self._constants:
            self._constants[key] = torch.tensor(literal, **options)
        return self._constants[key]
