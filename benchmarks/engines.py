"""The contenders of `step_time.py`. Each takes a Llama and a maker of optimizers, and returns one training step."""

from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import shardwise


def plain_step(model, optimizers, after_backward=lambda: None):
    def step(tokens):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        after_backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    return step


def floor(model, make_optimizers):
    """A rank's arithmetic, with its share of the update and no communication. It trains wrongly."""

    def share(tensor):
        return tensor.detach().tensor_split(dist.get_world_size())[dist.get_rank()]

    shares = {parameter: torch.nn.Parameter(share(parameter)) for parameter in model.to(device()).parameters()}

    def keep_share_of_gradients():
        for parameter, mine in shares.items():
            mine.grad, parameter.grad = share(parameter.grad), None

    named = [(name, shares[parameter]) for name, parameter in model.named_parameters()]
    return plain_step(model, make_optimizers(named), keep_share_of_gradients)


def ddp(model, make_optimizers):
    options = {"gradient_as_bucket_view": True, "broadcast_buffers": False}
    model = torch.nn.parallel.DistributedDataParallel(model.to(device()), **options)
    return plain_step(model, make_optimizers(model.named_parameters()))


def fsdp1(model, make_optimizers):
    """With flat parameters, which are faster than `use_orig_params`."""
    policy = ModuleWrapPolicy({type(model.model.layers[0])})
    model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device(), forward_prefetch=True)
    return plain_step(model, make_optimizers(model.named_parameters()))


def fsdp2(model, make_optimizers, reshard):
    for layer in model.model.layers:
        fully_shard(layer, reshard_after_forward=reshard)
    return plain_step(fully_shard(model), make_optimizers(model.named_parameters()))


def deepspeed3(model, make_optimizers):
    """With buckets of about one block, since the defaults would keep models of this size whole."""
    import deepspeed

    block = max(10**7, sum(parameter.numel() for parameter in model.model.layers[0].parameters()))
    zero = {
        "stage": 3,
        "overlap_comm": True,
        "reduce_bucket_size": block,
        "stage3_prefetch_bucket_size": block,
        "stage3_max_live_parameters": 2 * block,
        "stage3_max_reuse_distance": 0,
    }
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0, "zero_optimization": zero}
    (optimizer,) = make_optimizers(model.named_parameters())
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step(tokens):
        loss = engine(tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        return loss

    return step


def sharded(model, make_optimizers, **options):
    shardwise.shard(model, device=device(), **options)
    return plain_step(model, make_optimizers(model.named_parameters()))


def device():
    return torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else torch.device("cpu")


ENGINES = {
    "floor": floor,
    "ddp": ddp,
    "fsdp1": fsdp1,
    "fsdp2": partial(fsdp2, reshard=True),
    "fsdp2-keep": partial(fsdp2, reshard=False),
    "deepspeed3": deepspeed3,
    "shardwise": sharded,
    "shardwise-network": partial(sharded, transport="network"),
    "shardwise-network-stage2": partial(sharded, transport="network", stage=2),
    "shardwise-network-stage1": partial(sharded, transport="network", stage=1),
}
# The others flatten matrices, or update only a part of each.
KEEP_MATRICES = [name for name in ENGINES if name not in ("floor", "fsdp1", "deepspeed3")]
