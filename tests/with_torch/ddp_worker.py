"""One rank of test_distributed.py."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import kernel_core as kc


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = torch.nn.Parameter(torch.randn(16)), torch.nn.Parameter(torch.randn(5, 16))

    def forward(self, x, target):
        return kc.ops.cross_entropy(kc.ops.linear(kc.ops.rms_norm(x, self.norm), self.head), target)


def train(model, x, target):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(x, target).backward()
        optimizer.step()
    return list(model.parameters())


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    model, x, target = Classifier(), torch.randn(8, 16), torch.randint(5, (8,))
    ddp = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    torch.testing.assert_close(train(ddp, x.chunk(2)[rank], target.chunk(2)[rank]), train(model, x, target))

    # A row that is split between the ranks must not be normalised in halves, in eager or in compiled code.
    split = distribute_tensor(x, init_device_mesh("cpu", (2,)), [Shard(1)])
    compiled = torch.compile(kc.ops.rms_norm, fullgraph=True, backend="aot_eager")
    for op in (kc.ops.rms_norm, kc.ops.layer_norm, kc.ops.softmax, compiled, lambda x: kc.ops.linear(x, x)):
        torch.testing.assert_close(op(split).full_tensor(), op(x))

    kc.configure(disable=["cpu_simd"] if rank else [])
    chosen = [None, None]
    dist.all_gather_object(chosen, kc.explain("rms_norm", x).chosen.backend)
    if rank == 0:
        print("ranks chose", *chosen)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
