"""Paged transfers between peers, from GPU memory to GPU memory."""

import contextlib

import pytest
import rdmareg

from tests.support import Daemon, pattern

PAGE, COUNT = 4096, 64


@pytest.mark.parametrize("path, staged", [("rdma", True), ("tcp", True), ("tcp", False)])
def test_pages_move_and_other_requests_blocks_stay(gpu, daemon, path, staged):
    with contextlib.ExitStack() as stack:
        here = gpu.start(daemon)
        theirs = stack.enter_context(Daemon()) if path == "tcp" else daemon
        there = stack.enter_context(rdmareg.connect(str(theirs.client_dir)))
        source, pool = gpu.malloc(PAGE * COUNT, pattern(PAGE * COUNT)), gpu.malloc(2 * PAGE * COUNT)
        server = there.listen("127.0.0.1:0", secret=b"secret")
        server.offer("kv", there.register(pool, force_staging=staged), "rw")
        peer = here.dial(server.address, secret=b"secret")
        lease = here.register(source, force_staging=staged)
        assert lease.path == ("staged" if staged else "dmabuf")
        gpu.write(pool, b"." * (2 * PAGE * COUNT))

        starts = range(0, PAGE * COUNT, PAGE)
        pages = rdmareg.Pages(lease, peer.lookup("kv"), starts, [2 * at for at in starts], PAGE)
        peer.write_pages(pages, notice=b"request 7").wait()
        assert server.next_notice().data == b"request 7"
        sent = pattern(PAGE * COUNT)
        assert gpu.read(pool) == b"".join(sent[at:at + PAGE] + b"." * PAGE for at in starts)

        gpu.write(source, bytes(PAGE * COUNT))
        peer.read_pages(pages).wait()
        assert gpu.read(source) == sent
        assert [rail.kind for rail in peer.rails] == [path]
