"""The main job as another project would do it: memory is registered, and a write lands in it."""

import rdmareg

TEXT = b"moved by RDMA"

with rdmareg.connect() as client:
    source, target = client.allocate(len(TEXT)), client.allocate(len(TEXT), access="w")
    source.memory[:] = TEXT
    sender, receiver = client.endpoint(), client.endpoint()
    sender.connect(receiver.address)
    receiver.connect(sender.address)
    sender.write(source, target.remote()).wait()
    print(rdmareg.__version__, bytes(target.memory).decode())
