"""Times a whole round on two cores in a new process, with this checkout or with an earlier release."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import torch

from benchmarks.support.clustered_heads import PACKAGE, create_round_states, run_round
from fedgame_coordinator.schema import Cohort
from fedgame_coordinator.util.torch_device import use_one_thread

CURRENT_TIMER = "from benchmarks.support.clustered_heads import time_round"
RELEASED_TIMER = "from benchmarks.coordinator import timed_round as time_round"
TIMING_SCRIPT = """
import json, os
os.sched_setaffinity(0, {cores})
{timer}
time_round(300, "cpu")
print(json.dumps([time_round({count}, "cpu") for _ in range(2)]))
"""
HOST_OPERATORS = {"aten::normal_", "aten::randperm"}  # random numbers are drawn on the CPU for every device


def list_two_cores():
    return sorted(os.sched_getaffinity(0))[:2]


def time_round_in_subprocess(count, timer=CURRENT_TIMER, env=None):
    """Return the mean seconds of two first rounds, and their share of top peers in the correct group."""
    script = TIMING_SCRIPT.format(cores=list_two_cores(), timer=timer, count=count)
    env = os.environ | {"OMP_NUM_THREADS": "2"} | (env or {})
    output = subprocess.run([sys.executable, "-c", script], env=env, stdout=subprocess.PIPE, check=True).stdout
    return np.mean(json.loads(output), 0)


@contextmanager
def occupy_one_core():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            os.sched_setaffinity(process.pid, list_two_cores()[:1])
            yield
        finally:
            process.kill()


def measure_host_share(count):
    """Return the share of a one-thread round's time outside the tensor operators, which a GPU would run."""
    states = create_round_states(count)
    with use_one_thread(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        seconds, _ = run_round(Cohort(PACKAGE.weights), states)
    operators = [each for each in profile.key_averages() if each.key.startswith("aten::")]
    return 1 - sum(each.self_cpu_time_total for each in operators if each.key not in HOST_OPERATORS) / 1e6 / seconds
