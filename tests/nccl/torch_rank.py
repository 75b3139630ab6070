"""torch_rank.py WORK: one rank of a plain torch.distributed job, which job.py starts."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist

DEVICE = torch.device("cuda", 0)


def numbers(rank, count, salt=0):
    """Whole numbers, so that their sum is exact in any order."""
    generator = torch.Generator(DEVICE).manual_seed(1000 * salt + rank)
    return torch.randint(1 << 20, (count,), generator=generator, device=DEVICE).float()


def collectives(rank, world):
    # The sizes come round again with other values, so that stale bytes cannot pass.
    for salt, count in enumerate([1, 1001, 65536, 1_500_003] * 2):
        inputs = [numbers(each, count, salt) for each in range(world)]
        ours = inputs[rank]

        total = ours.clone()
        dist.all_reduce(total)
        assert torch.equal(total, sum(inputs)), "all_reduce"

        gathered = torch.empty(world * count, device=DEVICE)
        dist.all_gather_into_tensor(gathered, ours)
        assert torch.equal(gathered, torch.cat(inputs)), "all_gather"

        told = ours.clone()
        dist.broadcast(told, salt % world)
        assert torch.equal(told, inputs[salt % world]), "broadcast"

        passed = torch.empty_like(ours)
        for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, ours, (rank + 1) % world),
                                            dist.P2POp(dist.irecv, passed, (rank - 1) % world)]):
            work.wait()
        assert torch.equal(passed, inputs[rank - 1]), "send and receive"

        dist.all_to_all_single(gathered, torch.cat([ours + peer for peer in range(world)]))
        assert torch.equal(gathered, torch.cat(inputs) + rank), "all_to_all"
    print("all results are right", flush=True)


def start_again(rank, world):
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("nccl", f"file://{os.getcwd()}/store", rank=rank, world_size=world,
                            device_id=DEVICE)
    collectives(rank, world)


def reduce_for_ever(rank, world):
    data = torch.zeros(1 << 22, device=DEVICE)
    while True:
        dist.all_reduce(data)
        torch.cuda.synchronize()
        print("reduced", flush=True)


def reduce_on_request(rank, world):
    print("connected", flush=True)
    sys.stdin.read()
    reduce_for_ever(rank, world)


def measure(rank, world):
    times = {}
    for mebibytes in map(int, sys.argv[2:]):
        data = torch.empty(mebibytes << 18, device=DEVICE)
        for _ in range(16):
            data.fill_(rank + 1)
            dist.barrier()
            start = time.perf_counter()
            dist.all_reduce(data)
            torch.cuda.synchronize()
            times.setdefault(mebibytes, []).append(1000 * (time.perf_counter() - start))
            assert (data == world * (world + 1) // 2).all()
        del times[mebibytes][0]  # It makes the connections.
    print("milliseconds", json.dumps(times), flush=True)


dist.init_process_group("nccl", device_id=DEVICE)
globals()[sys.argv[1]](dist.get_rank(), dist.get_world_size())
dist.destroy_process_group()
