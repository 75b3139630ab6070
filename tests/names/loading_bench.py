"""The benchmark's rows for loading, attaching and restarting. Each round is a new process."""

import importlib.util
import os
import tempfile
import time

from tests.support import DEADLINE, Daemon, Process

ROUNDS = 3
DEVICE = "cuda"
LLAMA = {"vocab_size": 128256, "hidden_size": 3072, "intermediate_size": 8192,
         "num_hidden_layers": 38, "num_attention_heads": 24, "tie_word_embeddings": True}

SAVE = """
    import torch, transformers
    with torch.device(device):
        config = transformers.LlamaConfig(**llama)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="100GB")
    os.sync()  # Dirty pages cannot be dropped from the cache."""
START = """
    import pickle, time, torch
    from concurrent.futures import ThreadPoolExecutor
    from multiprocessing.reduction import ForkingPickler
    from safetensors.torch import load_file
    import torch.multiprocessing

    def synchronize():
        torch.ones(1, device=device).item()

    def read_through_pinned_memory(threads=8, chunk=8 << 20):
        size, fd = os.path.getsize(file), os.open(file, os.O_RDONLY)
        target = torch.empty(size, dtype=torch.uint8, device=device)

        def work(thread):
            pinned = torch.empty(chunk, dtype=torch.uint8, pin_memory=True)
            with torch.cuda.stream(torch.cuda.Stream()):
                for at in range(thread * chunk, size, threads * chunk):
                    count = os.preadv(fd, [pinned.numpy()], at)
                    target[at:at + count].copy_(pinned[:count])

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, range(threads)))
        return target

    synchronize()"""
TIMED = """
    start = time.perf_counter()
    result = {}
    synchronize()
    time.perf_counter() - start"""
FIRST_TOKEN = """
    import importlib.util, torch
    from transformers import AutoModelForCausalLM as Auto
    if attach:
        model = rdmareg.transformers.from_pretrained(Auto, folder, device_map=device)
    elif importlib.util.find_spec("accelerate"):
        model = Auto.from_pretrained(folder, device_map=device)
    else:
        model = Auto.from_pretrained(folder).to(device)
    model.generate(torch.tensor([[1, 5, 9]], device=device), max_new_tokens=1)[0, -1].item()"""


class Bench:
    def __init__(self, daemon, folder):
        self.daemon = daemon
        self.file = f"{folder}/model.safetensors"
        self.variables = {"folder": folder, "file": self.file, "device": DEVICE}
        with self.process() as process:
            self.run(process, SAVE, llama=LLAMA)

    def process(self):
        return Process(env={"RDMAREG_DIR": self.daemon.client_dir, "HF_HUB_OFFLINE": 1})

    def run(self, process, code, **variables):
        process.start(code, **self.variables, **variables)
        return process.result(10 * DEADLINE)

    def seconds(self, expression, **variables):
        with self.process() as process:
            self.run(process, START)
            return self.run(process, TIMED.format(expression), **variables)

    def forget(self):
        self.daemon.wait_for(clients=0)
        for info in self.daemon.json("names")["names"]:
            self.daemon.ctl("remove", info["tenant"], info["name"])

    def load(self):
        self.forget()
        return self.seconds("rdmareg.connect().load('model', file, to=device)")

    def load_file(self):
        return self.load(), self.seconds("load_file(file, device=device)")

    def load_pinned(self):
        return self.load(), self.seconds("read_through_pinned_memory()")

    def attach_ipc(self):
        self.load()
        with self.process() as owner:
            self.run(owner, START)
            self.run(owner, "state = load_file(file, device=device)")
            handles = self.run(owner, "bytes(ForkingPickler.dumps(state))")
            return (self.seconds("rdmareg.connect().attach('model')"),
                    self.seconds("pickle.loads(handles)", handles=handles))

    def first_token(self, attach, cached):
        with open(self.file, "rb", buffering=0) as file:
            if not cached:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while cached and file.read(64 << 20):
                pass
        start = time.perf_counter()
        with self.process() as process:
            return self.run(process, FIRST_TOKEN, attach=attach), time.perf_counter() - start

    def restart_warm(self, cached=True):
        if not any("transformers/" in info["name"] for info in self.daemon.json("names")["names"]):
            self.first_token(True, True)
        tokens, times = zip(self.first_token(True, cached), self.first_token(False, cached))
        assert tokens[0] == tokens[1], "the two models give different tokens"
        return times

    def restart_cold(self):
        return self.restart_warm(cached=False)


def rows(names):
    """There are none without a GPU, PyTorch and transformers."""
    if names and any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd"))) and all(
            map(importlib.util.find_spec, ("torch", "transformers"))):
        yield from measure(names)


def measure(names):
    with Daemon() as daemon, tempfile.TemporaryDirectory() as folder:
        bench = Bench(daemon, folder)
        for name in names:
            ours, peer = zip(*(getattr(bench, name)() for _ in range(ROUNDS)))
            yield {"id": name, "unit": "s", "ours": ours, "peer": peer}
        bench.forget()
