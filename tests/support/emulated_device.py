"""A second torch device that is emulated on the CPU, for machines with no GPU."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device("mps")  # only its name is used, which fused optimizers check
CPU = torch.device("cpu")
HOST_READS = {"tolist", "item", "__bool__", "__int__", "__float__"}


def get_storage(tensor):
    while torch._C._functorch.is_batchedtensor(tensor):  # inside `torch.vmap`
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def is_on_device(tensor):
    return getattr(get_storage(tensor), "is_emulated", False)


def list_tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def is_emulated_device(value):
    return isinstance(value, torch.device) and value == DEVICE


class EmulatedDevice(TorchFunctionMode):
    """Marks the storage of each tensor on DEVICE, raises where CUDA would for mixed devices, and counts transfers."""

    transfer_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        tensors = list_tensors((args, kwargs))
        from_device = any(map(is_on_device, tensors))
        to_device = any(map(is_emulated_device, tree_leaves((args, kwargs))))
        if function == torch.Tensor.device.__get__:
            return DEVICE if from_device else CPU
        if name in ("__set__", "_parse_to", "_has_compatible_shallow_copy_type"):  # parts of `Module.to`
            return function(*args, **kwargs)
        if from_device and name in ("numpy", "__array__"):
            raise RuntimeError(f"{name} needs a tensor on the CPU")
        if from_device and any(tensor.ndim and not is_on_device(tensor) for tensor in tensors):
            raise RuntimeError(f"{name} got tensors on two devices")
        if to_device and "generator" in kwargs:
            raise RuntimeError(f"{name} got a generator on another device")

        args, kwargs = tree_map(lambda value: CPU if is_emulated_device(value) else value, (args, kwargs))
        result = function(*args, **kwargs)
        if from_device and name == "cpu":
            self.transfer_count += 1
            return result.clone()
        if to_device and not from_device and name in ("to", "tensor", "as_tensor"):
            self.transfer_count += 1
            result = result.clone()
        self.transfer_count += from_device and name in HOST_READS
        if from_device and name == "__getitem__" and isinstance(args[1], tuple):
            self.transfer_count += sum(isinstance(index, list) for index in args[1])
        for tensor in list_tensors(result) if from_device or to_device else ():
            get_storage(tensor).is_emulated = True
        return result
