"""The reference: the same head, trained by a torch client under Flower's FedAvg on precomputed features."""

import json
import resource
import time
from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()
# As in fedgame_coordinator.models.edge_recipe and the station's training plan, which Flower's environment lacks.
INPUTS, HIDDEN, EMBEDDING, ANCHORS, STEPS, BATCH = 54, 8, 32, 38, 25, 32
HOURS = torch.arange(24)


def create_head():
    hidden = torch.nn.Linear(INPUTS + len(HOURS), HIDDEN)
    return torch.nn.Sequential(hidden, torch.nn.ReLU(), torch.nn.Linear(HIDDEN, EMBEDDING))


@client.train()
def train_head(message, context):
    torch.set_num_threads(1)
    directory, head, levels = Path(context.node_config["directory"]), create_head(), torch.tensor([0.1, 0.5, 0.9])
    head.load_state_dict(message.content["arrays"].to_torch_state_dict())
    features, actual_kw = (torch.from_numpy(np.load(directory / f"{name}.npy")) for name in ("features", "actual_kw"))
    # The base model's frozen output layers. Only time and bytes are compared, so the weights are arbitrary.
    anchor_logits, offset = (torch.nn.Linear(EMBEDDING, width).requires_grad_(False) for width in (3 * ANCHORS, 3))
    optimizer, started_s = torch.optim.Adam(head.parameters(), 3e-3), time.process_time()
    for rows in torch.randint(len(features), (STEPS, BATCH)):
        inputs, hour, anchors, unit_kw, _bounds = features[rows].split([INPUTS, 1, ANCHORS, 1, 2], -1)
        hours_apart = (hour - HOURS).abs()
        hour_encoding = 2 * (1 - torch.minimum(hours_apart, 24 - hours_apart) / 1.5).relu()
        embedding = 2 * inputs[..., :EMBEDDING] + head(torch.cat([inputs, hour_encoding], -1))
        anchor_weights = anchor_logits(embedding).unflatten(-1, (3, ANCHORS)).softmax(-1)
        quantiles = (anchor_weights * anchors[:, :, None]).sum(-1) + offset(embedding) / 4
        is_known = ~actual_kw[rows, :, None].isnan()
        error = actual_kw[rows, :, None].nan_to_num() / unit_kw - torch.nn.functional.leaky_relu(quantiles, 0.1)
        optimizer.zero_grad()
        ((error * (levels - (error < 0).float()) * is_known).sum() / is_known.sum() / 3).backward()
        optimizer.step()
    with (directory / "rounds.jsonl").open("a") as file:
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        print(
            json.dumps({"steps_s": time.process_time() - started_s, "all_s": time.process_time(), "peak_mb": peak_mb}),
            file=file,
        )
    reply = {"arrays": ArrayRecord(head.state_dict()), "metrics": MetricRecord({"num-examples": len(features)})}
    return Message(RecordDict(reply), reply_to=message)


@server.main()
def run_server(grid, context):
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=1, min_available_nodes=1)
    strategy.start(grid, ArrayRecord(create_head().state_dict()), num_rounds=context.run_config["rounds"])
