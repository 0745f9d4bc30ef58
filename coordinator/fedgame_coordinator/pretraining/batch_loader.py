"""Provides pretraining's batches. For a GPU, worker processes simulate and sample them ahead of the training steps."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from fedgame_coordinator.models.features import ModelInputs
from fedgame_coordinator.pretraining.dataset import LoadSegment, SitePool, TrainingBatch

POOL_SITES = 1024
INTERVAL_CYCLE_MIN = (60, 15, 60, 5, 60, 15, 60, 60, 30, 60, 15, 60, 5)
WORKERS_PER_BATCH_SCALE = 4  # numpy prepares a batch more slowly than a GPU trains on it


@dataclass
class BatchStream(IterableDataset[TrainingBatch]):
    """One batch for each of `steps`. Workers take the steps in turn, and each has its own pool of sites.

    One worker yields the same batches as the main process does without workers.
    """

    steps: int
    seed: int
    measured: Sequence[LoadSegment] = ()
    batch_scale: int = 1

    def __iter__(self) -> Iterator[TrainingBatch]:
        worker = get_worker_info()
        worker_index, worker_count = (worker.id, worker.num_workers) if worker else (0, 1)
        rng = np.random.Generator(np.random.PCG64(self.seed).jumped(worker_index))
        pool = SitePool(rng, min(POOL_SITES, 8 * self.steps), self.measured)
        replaced_sites = itertools.cycle(range(pool.size))
        for batch_index, step in enumerate(range(worker_index, self.steps, worker_count)):
            if batch_index % 2:
                for site in itertools.islice(replaced_sites, self.batch_scale):
                    pool.replace_site(site)
            yield pool.sample_batch(INTERVAL_CYCLE_MIN[step % len(INTERVAL_CYCLE_MIN)], self.batch_scale)


def load_batches(stream: BatchStream, device: torch.device, worker_count: int | None) -> Iterable[TrainingBatch]:
    """Return the batches of `stream`, on the CPU. By default only CUDA has workers: otherwise torch needs the cores."""
    is_cuda = device.type == "cuda"
    if worker_count is None:
        spare_cores = (os.cpu_count() or 1) - 1
        worker_count = min(spare_cores, WORKERS_PER_BATCH_SCALE * stream.batch_scale) if is_cuda else 0
    return DataLoader(stream, batch_size=None, num_workers=worker_count, pin_memory=is_cuda)


def move_batch(batch: TrainingBatch, device: torch.device) -> TrainingBatch:
    inputs, *targets = batch
    moved_inputs = ModelInputs(*(values.to(device, non_blocking=True) for values in inputs))
    return TrainingBatch(moved_inputs, *(values.to(device, non_blocking=True) for values in targets))
