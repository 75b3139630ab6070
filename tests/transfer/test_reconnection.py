"""Connecting again, by one side or both: success always means that the bytes arrived."""

import pytest

from tests.support import pattern
from tests.transfer.support import (
    canaries, fails, filled, only, pair, rejoin, send_past_half_of_the_psns)

SIZE = 10_000  # Several packets.
HASTY = {"ack_timeout_us": 250_000, "retries": 3}


def exercise(client, a, b, seed):
    """Each kind of operation from `a`, checked by its bytes."""
    source, target = filled(client, SIZE, seed), canaries(client, SIZE, "rw")
    a.write(source, target.remote()).wait()
    assert target.memory == pattern(SIZE, seed)

    inbox = canaries(client, SIZE)
    arrival = b.receive(inbox)
    a.send(source).wait()
    assert arrival.wait().length == SIZE and inbox.memory == pattern(SIZE, seed)
    if a.address.transport == "uc":
        return

    back = canaries(client, SIZE)
    a.read(back, target.remote()).wait()
    assert back.memory == pattern(SIZE, seed)

    counter, old = client.allocate(8, "a"), canaries(client, 8)
    counter.memory[:] = seed.to_bytes(8, "little")
    a.fetch_add(old, counter.remote(), 0, 1).wait()
    assert (old.memory[0], counter.memory[0]) == (seed, seed + 1)


@pytest.mark.host
@pytest.mark.guest
@pytest.mark.parametrize("reset", [False, True])
def test_one_side_connects_again_by_itself_and_loses_nothing(client, reset):
    a, b = pair(client)
    for seed in (1, 2, 3):
        exercise(client, a, b, seed)
        if reset:
            a.reset()
        a.connect(b.address)


@pytest.mark.host
@pytest.mark.guest
def test_both_sides_connect_again_in_either_order_with_the_same_addresses(client):
    a, b = pair(client, send_entries=4)
    addresses = a.address, b.address
    for seed, order in enumerate([(a, b), (b, a), (a, b)], 1):
        exercise(client, a, b, seed)
        exercise(client, b, a, seed)
        rejoin(*order)
    assert (a.address, b.address) == addresses


@pytest.mark.host
@pytest.mark.guest
def test_work_posted_before_the_peer_has_connected_again_waits_for_it(client):
    a, b = pair(client, ack_timeout_us=1_000_000)
    exercise(client, a, b, 1)
    source, inbox = filled(client, 8), canaries(client, 8)
    a.reset(), b.reset()
    arrival = b.receive(inbox)
    a.connect(b.address)
    send = a.send(source)
    b.connect(a.address)
    assert send.wait().ok and arrival.wait().length == 8 and inbox.memory == pattern(8)


@pytest.mark.host
@pytest.mark.guest
def test_the_side_that_did_not_connect_again_gets_an_error(client):
    a, b = pair(client, **HASTY)
    exercise(client, a, b, 1)
    b.connect(a.address)
    target = canaries(client, 8, "w")
    with fails("peer", "did not answer"):
        a.write(filled(client, 8), target.remote()).wait()
    assert target.memory == only(8)
    rejoin(a, b)
    exercise(client, a, b, 2)


def test_going_back_to_an_earlier_peer_loses_nothing(client):
    a, b = pair(client)
    exercise(client, a, b, 1), exercise(client, a, b, 2)
    c = client.endpoint()
    rejoin(a, c)
    exercise(client, a, c, 3)
    a.connect(b.address)
    exercise(client, a, b, 4)


def test_a_peer_that_has_gone_is_named_by_the_first_operation(client):
    a, b = pair(client, ack_timeout_us=1000)
    exercise(client, a, b, 1)
    a.connect(b.address)
    b.close()
    with fails("peer", "did not answer"):
        a.write(None, None).wait()


def test_uc_needs_nothing_of_the_other_side(client):
    a, b = pair(client, transport="uc")
    for seed, (one, other) in enumerate([(a, b), (b, a), (a, b)], 1):
        exercise(client, a, b, seed)
        one.connect(other.address)


def test_after_a_long_connection_the_address_is_stale_and_reset_gives_a_new_one(client):
    a, b = pair(client, mtu=256)
    send_past_half_of_the_psns(client, a)
    old = a.address, b.address
    for one, other in ((a, b), (b, a)):
        one.reset()
        assert one.address in old
        for _ in range(2):
            with fails("stale", "reset both sides"):
                one.connect(other.address)
    a.reset(), b.reset()
    assert a.address not in old and b.address not in old
    rejoin(a, b)
    exercise(client, a, b, 1), exercise(client, b, a, 2)


def test_a_refusal_lets_even_a_long_connection_start_again(client):
    a, b = pair(client, mtu=256)
    send_past_half_of_the_psns(client, a)
    released = client.allocate(8, "w")
    remote = released.remote()
    released.release()
    with fails("remote_access"):
        a.write(filled(client, 8), remote).wait()
    rejoin(b, a)
    exercise(client, a, b, 1)
