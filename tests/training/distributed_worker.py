"""One rank of test_distributed.py."""

import sys
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
from pairs import SETUPS, assert_near, batch, changes, gradients, learning, pair, through_our_kernels
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import kernel_core as kc


def train(model, inputs):
    optimizer = torch.optim.SGD(learning(model).values(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(**inputs).loss.backward()
        optimizer.step()


def own_half(inputs):
    return {name: each.chunk(2)[dist.get_rank()] for name, each in inputs.items()}


def shard(model, **options):
    for layer in [each for name, each in model.named_modules() if name.rpartition(".")[0].endswith("layers")]:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def with_ddp(model, kind):
    return torch.nn.parallel.DistributedDataParallel(model)


def with_fsdp(model, kind):
    ignored = {each for each in model.parameters() if not each.requires_grad} if kind.startswith("int") else None
    shard(model, mesh=init_device_mesh("cpu", (2,)), ignored_params=ignored)
    assert all(isinstance(each, DTensor) for each in learning(model).values())
    return model


def trains_as_one_process_does(wrap, kind, fused_loss):
    stock, ours, ops, allowed = pair(kind, fused_loss=fused_loss)
    share, parallel = kc.report(ours).quantized_share, wrap(ours, kind)
    with through_our_kernels(ops):
        found = changes(ours, partial(train, parallel, own_half(batch())))
    assert_near(found, changes(stock, partial(train, stock, batch())), max(allowed, 1e-3))
    assert kc.report(ours).quantized_share == share


def fsdp_refuses_to_shard_codes():
    _, ours, _, _ = pair("int4")
    before = gradients(ours)
    with pytest.raises(RuntimeError, match=r"cannot shard a quantized weight.*ignored_params"):
        shard(ours, mesh=init_device_mesh("cpu", (2,)))
    torch.testing.assert_close(gradients(ours), before)


def rows_that_are_split():
    torch.manual_seed(0)
    x = torch.randn(8, 16)
    # A row that is split between the ranks must not be normalised in halves, in eager or in compiled code.
    split = distribute_tensor(x, init_device_mesh("cpu", (2,)), [Shard(1)])
    compiled = torch.compile(kc.ops.rms_norm, fullgraph=True, backend="aot_eager")
    for op in (kc.ops.rms_norm, kc.ops.layer_norm, kc.ops.softmax, compiled, lambda x: kc.ops.linear(x, x)):
        torch.testing.assert_close(op(split).full_tensor(), op(x))


def each_rank_chooses_for_itself():
    kc.configure(disable=["cpu_simd"] if dist.get_rank() else [])
    chosen = [None, None]
    dist.all_gather_object(chosen, kc.explain("rms_norm", torch.ones(8)).chosen.backend)
    assert chosen == ["cpu_simd", "cpu_ref"]


def main():
    dist.init_process_group("gloo")
    for wrap, (kind, fused_loss) in product((with_ddp, with_fsdp), SETUPS):
        print(wrap.__name__, kind, file=sys.stderr)
        trains_as_one_process_does(wrap, kind, fused_loss)
    fsdp_refuses_to_shard_codes()
    rows_that_are_split()
    each_rank_chooses_for_itself()
    print("finished")
    dist.barrier()  # a thread of gloo's that still holds a tensor when Python exits would abort the process
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
