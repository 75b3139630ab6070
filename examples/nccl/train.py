"""An ordinary DDP job, which knows nothing of rdmareg. On each host:

    NCCL_NET_PLUGIN=rdmareg NCCL_NET=rdmareg \\
        torchrun --nnodes 2 --nproc-per-node gpu --rdzv-backend c10d --rdzv-endpoint HOST train.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)

torch.manual_seed(0)
teacher = nn.Linear(256, 16).to(device).requires_grad_(False)
model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 16)).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

torch.manual_seed(1 + dist.get_rank())
for step in range(50):
    batch = torch.randn(64, 256, device=device)
    loss = nn.functional.mse_loss(model(batch), teacher(batch))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"rank {dist.get_rank()} step {step} loss {loss.item()}", flush=True)

dist.destroy_process_group()
