"""The Python package beside that of the first release, both on today's library and daemon."""

import contextlib
import subprocess
import tempfile

from tests.support import OUT, ROOT, Daemon, Process

RELEASE = "12f93b9"
ROUNDS = 15

SETUP = """
    import timeit
    client = rdmareg.connect()
    source, target = client.allocate(4096, "r"), client.allocate(4096, "w")
    view, remote = source.memory, target.remote()
    near, far = client.endpoint(), client.endpoint()
    near.connect(far.address), far.connect(near.address)

    def python_hit():
        lease = client.register(view, "r")
        lease.rkey
        lease.release()

    def python_write():
        near.write((source, 0, 8), remote).wait()

    rdmareg.__file__
"""


def row(name):
    with tempfile.TemporaryDirectory() as earlier, Daemon() as daemon, \
            contextlib.ExitStack() as stack:
        archive = subprocess.check_output(["git", "archive", f"{RELEASE}:client/python"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        sides = []
        for package in (OUT / "python", earlier):
            sides.append(stack.enter_context(Process(env={
                "PYTHONPATH": f"{package}:{ROOT}", "LD_LIBRARY_PATH": OUT / "lib",
                "RDMAREG_DIR": daemon.client_dir})))
            assert sides[-1].run(SETUP).startswith(str(package))
        ours, peer = zip(*([side.run(f"timeit.timeit({name}, number=5000) / 5000 * 1e6")
                            for side in sides] for _ in range(ROUNDS)))
    return {"id": name, "unit": "us", "ours": ours, "peer": peer}
