"""A lease on a PyTorch tensor touches the tensor's own bytes, and only while it has them."""

import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import rdmareg

from tests.frameworks.helpers import need
from tests.names.helpers import refused
from tests.support import pattern

torch = need("torch")

# The C library returns so large a block to the kernel, so touching it once freed is a crash.
HUGE = 33 << 20
SMALL = 4096


def assign(tensor):
    tensor.data = tensor.clone()


MOVES = {
    "share_memory_": lambda tensor: tensor.share_memory_(),
    "queue": lambda tensor: ForkingPickler.loads(ForkingPickler.dumps(tensor)),
    "offload": lambda tensor: tensor.untyped_storage().resize_(0),
    "grow": lambda tensor: tensor.resize_(2 * len(tensor)),
    "grow an alias": lambda tensor: tensor.detach().resize_(2 * len(tensor)),
    "shrink": lambda tensor: tensor.resize_(len(tensor) // 2),
    "thin out": lambda tensor: tensor.as_strided_([len(tensor) // 2], [2]),
    "set_": lambda tensor: tensor.set_(tensor.clone()),
    "data": assign,
}
moves = pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)


@moves
def test_a_lease_is_stale_once_its_tensor_has_moved(client, loop, move):
    tensor = torch.zeros(SMALL, dtype=torch.uint8)
    lease = client.register(tensor, "rw", allow_staging=True)
    other = client.allocate(SMALL, "rw")
    pages = rdmareg.Pages(lease, other.remote(), [0], [0], SMALL)
    move(tensor)
    assert not lease.valid
    for use in (lambda: loop.sent_by(lease), lambda: loop.read_into(lease, pattern(SMALL)),
                lambda: loop.near.write_pages(pages), lambda: loop.near.receive(lease),
                lease.sync, lambda: lease.sync("from_peer"), lease.remote, lambda: lease.rkey):
        with refused("stale", "register the object again"):
            use()
    lease.release()
    assert loop.sent_by(loop.holding(b"unharmed")) == b"unharmed"


@pytest.mark.parametrize("way", ["operation", "queue"])
@pytest.mark.parametrize("move", ["share_memory_", "offload", "grow", "data"])
def test_receives_in_flight_when_their_tensor_moves_are_stale(client, loop, move, way):
    tensor = torch.zeros(HUGE, dtype=torch.uint8)
    before = tensor.detach()
    lease = client.register(tensor)
    receives = [loop.near.receive((lease, offset, SMALL)) for offset in (0, SMALL)]
    MOVES[move](tensor)
    for receive in receives:
        loop.far.send(loop.holding(pattern(SMALL))).wait()
        if way == "queue":
            assert [done.error.reason for done in loop.near.queue.wait()] == ["stale"]
        else:
            with refused("stale", "moved or freed"):
                receive.wait()
    assert move != "data" or not before.any()


def test_another_thread_may_share_a_tensor_that_a_receive_is_waiting_for(client, loop):
    """A multiprocessing queue shares from a thread of its own."""
    tensor = torch.zeros(HUGE, dtype=torch.uint8)
    receive = loop.near.receive((client.register(tensor), 0, SMALL))
    message = loop.holding(pattern(SMALL))

    def share_and_send():
        tensor.share_memory_()  # It lets go of the GIL for long enough that the wait has begun.
        loop.far.send(message).wait()

    sharer = threading.Thread(target=share_and_send)
    sharer.start()
    with refused("stale"):
        receive.wait()
    sharer.join()


def test_a_numpy_view_of_a_tensor_moves_with_it(client, loop):
    tensor = torch.zeros(HUGE, dtype=torch.uint8)
    lease = client.register(tensor.numpy()[:SMALL])
    tensor.share_memory_()
    with refused("stale"):
        loop.sent_by(lease)


def test_what_moves_nothing_leaves_a_lease_working(client, loop):
    tensor = torch.zeros(8, 16, dtype=torch.uint8).share_memory_()
    lease = client.register(tensor)
    ForkingPickler.loads(ForkingPickler.dumps(tensor.share_memory_()))
    tensor.t_().unsqueeze_(0).add_(1)
    loop.read_into(lease, pattern(128))
    assert tensor[0].T.numpy().tobytes() == pattern(128)

    weight = torch.nn.Parameter(torch.ones(4))
    lease, kept = client.register(weight), weight.data
    weight.data = torch.zeros(4)
    assert not lease.valid
    weight.data = kept
    assert loop.sent_by(lease) == kept.numpy().tobytes()


def test_a_tensor_that_was_registered_can_be_offloaded_and_registered_again(client, loop):
    tensor = torch.zeros(SMALL, dtype=torch.uint8)
    client.register(tensor).release()
    tensor.untyped_storage().resize_(0)
    for call in (client.register, lambda view: client.publish("model", {"w": view})):
        with refused("stale", "resized to 0"):
            call(tensor)
    tensor.untyped_storage().resize_(SMALL)
    loop.read_into(client.register(tensor), pattern(SMALL))
    assert tensor.numpy().tobytes() == pattern(SMALL)


def test_a_view_with_gaps_moves_only_its_own_elements(client, loop):
    cache = torch.zeros(4, 2, 16, dtype=torch.uint8)
    keys = client.register(cache[:, 0])
    with refused("invalid", "gaps"):
        loop.read_into(keys, pattern(keys.length))
    source = loop.holding(pattern(64))
    pages = rdmareg.Pages(keys, source.remote(), range(0, 128, 32), range(0, 64, 16), 16)
    loop.near.read_pages(pages).wait()
    assert cache[:, 0].numpy().tobytes() == pattern(64) and not cache[:, 1].any()


class Wrapper(torch.Tensor):
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (4,), strides=(1,), storage_offset=2)

    @classmethod
    def __torch_dispatch__(cls, *arguments, **options):
        raise NotImplementedError


def quantized(dtype):
    return torch.quantize_per_tensor(torch.ones(8), 0.5, 0, dtype)


UNFIT = {
    "conjugate": (lambda: torch.ones(4, dtype=torch.complex64).conj(), "resolve_conj"),
    "negative": (lambda: torch.ones(1, dtype=torch.complex64).conj().imag, "resolve_neg"),
    "sparse": (lambda: torch.eye(4).to_sparse(), "indices and values"),
    "meta": (lambda: torch.ones(4, device="meta"), "no address"),
    "nested": (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "unbind"),
    "half bytes": (lambda: quantized(torch.quint4x2), "whole bytes"),
    "wrapper": (Wrapper, "only wraps others"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make, remedy", UNFIT.values(), ids=UNFIT)
def test_a_tensor_whose_memory_is_not_its_values_is_refused(client, make, remedy):
    with refused("unsupported", remedy):
        client.register(make())


def test_empty_tensors_and_scalars_register_with_the_rest(daemon, client, loop):
    state = {"weight": torch.arange(64.0), "none": torch.empty(4, 0, 8),
             "tail": torch.arange(8.0)[8:], "steps": torch.tensor(7)}
    leases = client.register(state, "rw", allow_staging=True)
    assert [lease.length for lease in leases.values()] == [256, 0, 0, 8]
    assert leases["none"].layout.shape == (4, 0, 8)
    assert loop.sent_by(leases["steps"]) == (7).to_bytes(8, "little")
    rdmareg.release(leases.values())
    daemon.wait_for(leases=0)
