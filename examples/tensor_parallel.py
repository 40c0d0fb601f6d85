"""A gated MLP split over two processes with DTensor, checked against the same block in one process.

torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import kernel_core as kc

WIDTH, INNER = 64, 256


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.gate, self.up = (nn.Parameter(torch.randn(INNER, WIDTH) / WIDTH**0.5) for _ in range(2))
        self.down = nn.Parameter(torch.randn(WIDTH, INNER) / INNER**0.5)

    def forward(self, x: Tensor) -> Tensor:
        x = kc.ops.rms_norm(x, self.norm)
        hidden = kc.ops.gated_activation(kc.ops.linear(x, self.gate), kc.ops.linear(x, self.up))
        return kc.ops.linear(hidden, self.down)


def sharded(block: Block, mesh: DeviceMesh) -> Block:
    """A copy in which each rank holds a share of the hidden features."""
    block = copy.deepcopy(block)
    for name, placement in {"norm": Replicate(), "gate": Shard(0), "up": Shard(0), "down": Shard(1)}.items():
        setattr(block, name, nn.Parameter(distribute_tensor(getattr(block, name).detach(), mesh, [placement])))
    return block


def whole(tensor: Tensor | None) -> Tensor:
    assert isinstance(tensor, DTensor)
    return tensor.full_tensor()


def main() -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
    torch.manual_seed(0)
    single, x = Block(), torch.randn(8, WIDTH)
    parallel = sharded(single, mesh)
    expected = single(x)
    expected.square().sum().backward()

    # DTensors go to the reference, whose torch ops know how to shard, reduce and differentiate.
    with kc.trace() as on_dtensors:
        result = whole(parallel(distribute_tensor(x, mesh, [Replicate()])))
    result.square().sum().backward()
    torch.testing.assert_close(result, expected)
    for mine, theirs in zip(parallel.parameters(), single.parameters(), strict=True):
        torch.testing.assert_close(whole(mine.grad), theirs.grad, rtol=1e-4, atol=1e-4)

    # Local shards are ordinary tensors, so each rank runs the best kernels for its own device.
    with torch.no_grad(), kc.trace() as on_shards:
        shards = {name: each.to_local() for name, each in parallel.named_parameters() if isinstance(each, DTensor)}
        summed = torch.func.functional_call(single, shards, x)
        dist.all_reduce(summed)
    torch.testing.assert_close(summed, expected)

    if dist.get_rank() == 0:
        print(f"On DTensors:\n{on_dtensors}\n\nOn local shards:\n{on_shards}\n")
        print(f"Outputs and gradients on {mesh.size()} processes match those on one.")
    dist.barrier()  # a thread of gloo's that still holds a tensor when Python exits would abort the process
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
