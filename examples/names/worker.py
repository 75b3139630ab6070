"""An inference worker whose weights outlive it. Run it, kill it, and run it again.

    python3 examples/names/worker.py /tmp/model.safetensors

The first run loads the file, which it makes with random weights if need be. Later runs attach.
`rdmareg list` shows the weights in between. Needs PyTorch and safetensors.
"""

import argparse
import hashlib
import os
import time
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

import rdmareg

NAME = "example/decoder"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, LAYERS, VOCABULARY = (3072, 38, 128256) if DEVICE == "cuda" else (256, 2, 1000)


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        inner = WIDTH * 8 // 3
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH) for _ in range(2))
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(WIDTH, inner, bias=False) for _ in range(2))
        self.down = nn.Linear(inner, WIDTH, bias=False)

    def forward(self, x: Any) -> Any:
        y = self.norms[0](x)
        q, k, v = (f(y).unflatten(1, (-1, 128)).transpose(0, 1) for f in (self.q, self.k, self.v))
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(y.transpose(0, 1).flatten(1))
        y = self.norms[1](x)
        return x + self.down(functional.silu(self.gate(y)) * self.up(y))


def decoder(device: str = "meta") -> Any:
    """On "meta" it has shapes and no memory."""
    with torch.device(device):
        model = nn.Sequential(
            nn.Embedding(VOCABULARY, WIDTH),
            *(Layer() for _ in range(LAYERS)),
            nn.RMSNorm(WIDTH),
        )
    return model.to(torch.bfloat16).requires_grad_(False)


def fingerprint(model: Any) -> str:
    """Of the logits for a fixed prompt."""
    logits = (model(torch.arange(64, device=DEVICE)) @ model[0].weight.T).float().cpu()
    assert logits.isfinite().all() and logits.std() > 0
    return hashlib.sha256(logits.numpy().tobytes()).hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    arguments = parser.parse_args()

    if not os.path.exists(arguments.file):
        save_file(decoder(DEVICE).state_dict(), arguments.file)
    model = decoder()
    torch.zeros(1, device=DEVICE)  # Starts CUDA, which a restart costs either way.
    start = time.perf_counter()
    with rdmareg.connect() as client:
        state = client.load(NAME, arguments.file, to=DEVICE, ttl=600)
        model.load_state_dict(state, assign=True)
        seconds = time.perf_counter() - start
        print(f"{state.info.length / 2**30:.2f} GiB ready in {seconds:.3f} s")
        print(f"version {state.info.version}, outputs {fingerprint(model)}")


if __name__ == "__main__":
    main()
