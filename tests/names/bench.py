"""Attaching after a worker's SIGKILL, against loading a safetensors file from the page cache.

    PYTHONPATH=out/python python3 -m tests.names.bench

Needs a GPU with 30 GiB free, PyTorch and safetensors, and no NIC. Fails if a target is missed.
"""

import argparse
import json
import statistics
import sys
import tempfile

import rdmareg

from tests.support import ROOT, Daemon, Process, wait_until

GIB = 1 << 30
TARGET_RATIO = 20
TARGET_BYTES = 8 * GIB

START = """
    import sys, time
    sys.path.insert(0, folder)
    from safetensors.torch import load_file
    from worker import *

    def timed(obtain):
        '''Seconds until the state dict is on the GPU, then until a module has it.'''
        global model
        model = decoder()
        torch.cuda.empty_cache()
        torch.cuda.synchronize()
        start = time.perf_counter()
        state = obtain()
        torch.cuda.synchronize()
        middle = time.perf_counter()
        model.load_state_dict(state, assign=True)
        return middle - start, time.perf_counter() - start"""
START_CUDA = "torch.zeros(1, device='cuda'); torch.cuda.synchronize()"


def measure(daemon, path, rounds):
    free_before = rdmareg.gpu.memory_info()[0]
    publisher, *successors = workers = [
        Process(env={"RDMAREG_DIR": daemon.client_dir}) for _ in range(1 + rounds)]
    try:
        for worker in workers:
            worker.start(START, folder=str(ROOT / "examples/names"), path=path)
        for worker in workers:
            worker.result()
        publisher.run("save_file(decoder('cuda').state_dict(), path)")
        loads = [publisher.run("timed(lambda: load_file(path, device='cuda'))")
                 for _ in range(rounds)]
        expected = publisher.run("fingerprint(model)")
        publishing, size, tensors, keys = publisher.run("""
            start = time.perf_counter()
            state = rdmareg.connect().publish(NAME, model.state_dict())
            seconds = time.perf_counter() - start
            seconds, state.info.length, len(state), state.leases[0].segments()""")
        publisher.kill()

        attaches = []
        for worker in successors:  # Each attaches for the first time, with no other worker alive.
            daemon.wait_for(clients=0)
            worker.run(START_CUDA)
            attaches.append(worker.run("timed(lambda: rdmareg.connect().attach(NAME))"))
            assert worker.run("fingerprint(model)") == expected, "the outputs differ"
            assert worker.run("rdmareg.connect().open(NAME).segments()") == keys, "the keys differ"
            worker.kill()
    finally:
        for worker in workers:
            worker.kill()

    def held():
        return free_before - rdmareg.gpu.memory_info()[0]

    daemon.wait_for(clients=0)
    held_by_name = held()
    with rdmareg.connect(daemon.client_dir) as client:
        client.remove(client.names()[0].name)
    wait_until(lambda: held() < size / 100, "the GPU's memory to be free", timeout=20)
    load, attach = (statistics.median(t[0] for t in times) for times in (loads, attaches))
    return {
        "format": 1, "gpu": rdmareg.gpu.info().name, "bytes": size, "tensors": tensors,
        "publish_seconds": publishing, "load_seconds": loads, "attach_seconds": attaches,
        "ratio": load / attach, "bytes_held_with_no_worker": held_by_name,
        "bytes_held_after_removal": held(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to put the 9 GiB file")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with Daemon() as daemon, tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        result = measure(daemon, f"{folder}/model.safetensors", arguments.rounds)
    print(json.dumps(result, indent=1))
    met = result["ratio"] >= TARGET_RATIO and result["bytes"] >= TARGET_BYTES
    print(f"attaching is {result['ratio']:.0f} times as fast; the target of {TARGET_RATIO} is "
          + ("met" if met else "MISSED"))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
