"""Ray Train: PyTorch on two workers, with shards of a dataset, one of which dies and resumes."""

import os
import tempfile

import ray
import ray.data
import torch
from ray import train
from ray.train.torch import TorchTrainer, prepare_model


def loop():
    torch.manual_seed(0)
    model, first = torch.nn.Linear(1, 1), 0
    if checkpoint := train.get_checkpoint():
        weights, first = torch.load(f"{checkpoint.path}/state")
        model.load_state_dict(weights)
    model, rank = prepare_model(model), train.get_context().get_world_rank()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for epoch in range(first, 3):
        if epoch == 1 and rank == 1 and not checkpoint:
            train.get_all_reported_checkpoints()  # This waits until the first has been kept.
            os._exit(1)
        (batch,) = train.get_dataset_shard("train").iter_torch_batches(batch_size=100)
        x = batch["id"].float()[:, None] / 100
        optimizer.zero_grad()
        ((model(x) - 3 * x) ** 2).mean().backward()
        optimizer.step()
        with tempfile.TemporaryDirectory() as scratch:
            torch.save((model.module.state_dict(), epoch + 1), f"{scratch}/state")
            saved = train.Checkpoint.from_directory(scratch) if rank == 0 else None
            weight = round(model.module.weight.item(), 3)
            train.report({"epoch": epoch, "rows": len(x), "weight": weight}, checkpoint=saved)


ray.init(num_cpus=3, include_dashboard=False)
with tempfile.TemporaryDirectory() as folder:
    result = TorchTrainer(
        loop,
        datasets={"train": ray.data.range(100, override_num_blocks=2)},
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(storage_path=folder, failure_config=train.FailureConfig(1)),
    ).fit()
    print("=>", result.metrics, result.error)
