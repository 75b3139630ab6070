#!/usr/bin/env python3
"""A prefill worker hands one request's KV cache to a decode worker in another process.

Each worker has a pool of blocks for each layer, and the request has different blocks in the two.
The pipe stands for whatever channel they have already; the cache itself does not go through it.
With GPUs, `client.register(list_of_tensors, ...)` takes the place of `allocate`.
"""

import hashlib
import multiprocessing
import random
import sys
from multiprocessing.connection import Connection

import rdmareg

LAYERS = 8
POOL_BLOCKS = 128
BLOCK_BYTES = 8192
REQUEST_BLOCKS = 40


def choose_blocks() -> list[int]:
    """The offsets of the request's blocks, as a fragmented allocator would give them."""
    return [block * BLOCK_BYTES for block in random.sample(range(POOL_BLOCKS), REQUEST_BLOCKS)]


def digest(pools: list[rdmareg.Lease], blocks: list[int]) -> bytes:
    views = [pool.memory for pool in pools]
    return hashlib.sha256(
        b"".join(view[start:start + BLOCK_BYTES] for view in views for start in blocks)
    ).digest()


def prefill(channel: Connection) -> None:
    with rdmareg.connect() as client:
        pools = [client.allocate(POOL_BLOCKS * BLOCK_BYTES) for _ in range(LAYERS)]
        for pool in pools:
            pool.memory[:] = random.randbytes(pool.length)
        blocks = choose_blocks()

        # Once for each pair of workers.
        endpoint = client.endpoint(near=pools[0])
        address, descriptors = channel.recv()
        endpoint.connect(address)
        remotes = [rdmareg.Remote.parse(descriptor) for descriptor in descriptors]
        channel.send(bytes(endpoint.address))

        # Once for each request.
        their_blocks = channel.recv()
        lists = [
            rdmareg.Pages(pool, remote, blocks, their_blocks, BLOCK_BYTES)
            for pool, remote in zip(pools, remotes)
        ]
        done = endpoint.write_pages(lists, notice=digest(pools, blocks)).wait()
        channel.send(done.length)


def decode(channel: Connection) -> bool:
    with rdmareg.connect() as client:
        pools = [client.allocate(POOL_BLOCKS * BLOCK_BYTES, access="w") for _ in range(LAYERS)]

        endpoint = client.endpoint(near=pools[0])
        channel.send((bytes(endpoint.address), [bytes(pool.remote()) for pool in pools]))
        endpoint.connect(channel.recv())

        blocks = choose_blocks()
        arrival = endpoint.receive_notice()
        channel.send(blocks)
        intact = arrival.wait().notice == digest(pools, blocks)
        print(f"{LAYERS * len(blocks)} blocks of {channel.recv()} bytes in all arrived",
              "intact" if intact else "damaged")
        return intact


def main() -> int:
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.Process(target=prefill, args=(theirs,), daemon=True)
    worker.start()
    theirs.close()
    intact = decode(ours)
    worker.join()
    return 0 if intact and worker.exitcode == 0 else 1


if __name__ == "__main__":
    sys.exit(main())
