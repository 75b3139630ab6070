"""On the stand-in CUDA library, which a process cannot unload."""

import os
import subprocess
import sys

from tests.frameworks.helpers import need
from tests.support import OUT

PROGRAM = """
import gc, torch, rdmareg
client = rdmareg.connect()
tensor = rdmareg.gpu.pinned_tensor(client, (4, 1024), torch.bfloat16)
assert tensor.shape == (4, 1024) and tensor.dtype == torch.bfloat16 and not tensor.any()
row = tensor[1]
del tensor
gc.collect()
near, far = client.endpoint(), client.endpoint()
near.connect(far.address)
far.connect(near.address)
with client.register(row, "w") as lease:
    assert lease.path == "memfd"
    near.write(client.register(torch.ones_like(row)), lease.remote()).wait()
assert row.eq(1).all()
del row, lease
gc.collect()
client.flush()
assert client.quota()["bytes"].used == 0
assert rdmareg.gpu.pinned_tensor(client, (0, 3)).shape == (0, 3)
"""


def test_a_pinned_tensor_is_reached_with_no_copy_and_freed_with_its_last_view(daemon):
    need("torch")
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, env={
        **os.environ, "RDMAREG_DIR": str(daemon.client_dir), "PYTHONPATH": str(OUT / "python"),
        "LD_LIBRARY_PATH": str(OUT / "test/cuda")})
