"""The oracle for mixed precision: `transformers` under PyTorch's DDP, autocast and GradScaler, on two processes."""

import json

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from framework.launch.rank.fork_server import start_fork_server
from tests import oracle

SCALE = 1024.0


def _work(rank, model_folder, data_folder, scratch):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(scratch / "store"), 2), rank=rank, world_size=2)
    samples = oracle.read_samples(data_folder / "train.jsonl", model_folder)
    for name, dtype in ("bf16", torch.bfloat16), ("fp16", torch.float16):
        model = torch.nn.parallel.DistributedDataParallel(oracle.load(model_folder))
        optimizer = oracle.adamw(model)
        metrics = []
        scaler = torch.amp.GradScaler("cpu", SCALE, enabled=name == "fp16")
        for step in range(oracle.STEPS):
            batch = oracle.batch(samples, step)
            tokens, labels = (
                torch.nn.utils.rnn.pad_sequence(column, batch_first=True, padding_value=padding)
                for column, padding in zip(zip(*batch[rank::2], strict=True), (0, -100), strict=True)
            )
            supervised = sum(int((labels != -100).sum()) for _, labels in batch)
            with torch.autocast("cpu", dtype):
                loss = model(tokens, labels=labels, num_items_in_batch=supervised).loss
            optimizer.zero_grad()
            scaler.scale(loss * 2).backward()  # DDP takes the mean over the ranks.
            scaler.unscale_(optimizer)
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), oracle.MAX_NORM)
            scaler.step(optimizer)
            scaler.update()
            loss = loss.detach()
            dist.all_reduce(loss)
            metrics.append({"train/loss": loss.item(), "clip/max_grad_norm": norm.item()})
        if rank == 0:
            save_file({"end": oracle.flat(model.parameters())}, scratch / name)
            (scratch / f"{name}.json").write_text(json.dumps(metrics))


def fine_tune(model_folder, data_folder, scratch):
    """By precision: the metrics of each step, and the weights at the end."""
    start_fork_server()
    torch.multiprocessing.start_processes(_work, (model_folder, data_folder, scratch), 2, start_method="forkserver")
    return {
        name: (json.loads((scratch / f"{name}.json").read_text()), load_file(scratch / name)["end"])
        for name in ("bf16", "fp16")
    }
