"""Seeded walks of two clients that transfer while their connection and leases are disturbed.

After each step every byte is compared with the model, so these hold throughout:
an operation that reports success moved exactly its bytes; no other byte changed; and after a
release or a close, a write with the old key is refused and changes nothing.

RDMAREG_WALK=SEED,STEPS runs another walk in place of the short one. The NIC races with the walk,
so a failure may take more than one run of its seed to show again.
"""

import collections
import contextlib
import dataclasses
import os
import random
import signal

import pytest
import rdmareg

from tests.stress.byte_model import ARENA_BYTES, Arena, Expected, Held, Range, Slice
from tests.support import DEADLINE, MACHINE, PAGE, wait_until
from tests.transfer.support import connect, fails, pair

pytestmark = [pytest.mark.host, pytest.mark.guest]

SOFT = MACHINE == "host"
# The walk often waits for a silent peer to be given up, so that must be quick. On a busy guest a
# sound connection can then time out too, which the walk allows there.
SETTINGS = {"ack_timeout_us": 8_000 if SOFT else 60_000, "retries": 3, "rnr_retries": 7,
            "rnr_delay_us": 5_000, "mtu": 1024, "send_entries": 16}
TIMED_OUT = set() if SOFT else {"peer", "flushed"}
MOST_LEASES = 6  # Of each side.
DIRECTIONS = {"to_peer": 1, "from_peer": 2}


class Interrupt(BaseException):
    """As KeyboardInterrupt, which would end pytest if it escaped."""


def interrupt(call, delay):
    """Raises from a signal handler after `delay`, and says whether that cut `call` short."""
    raised, returned = [], False

    def handle(*_):
        raised.append(True)
        raise Interrupt

    previous = signal.signal(signal.SIGALRM, handle)
    try:
        with contextlib.suppress(Interrupt):
            signal.setitimer(signal.ITIMER_REAL, delay)
            call()
            returned = True
            wait_until(lambda: raised, "the signal")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    return not returned


def outcome(operation):
    try:
        operation.wait(DEADLINE)
    except rdmareg.Error as error:
        assert error.reason != "timeout", "an operation never ended"
        print(f"  {error}")
        return error.reason
    return "ok"


class Observer:
    """A third client, which sees memory as any peer does over a connection that is left alone."""

    def __init__(self, daemon):
        self.client = connect(daemon)
        self.scratch = self.client.allocate(ARENA_BYTES)
        self.near, self.far = pair(self.client)

    def read(self, held, start, length):
        self.near.read((self.scratch, 0, length), held.remote, start - held.start).wait()
        return bytes(self.scratch.memory[:length])

    def write(self, held, start, data):
        self.scratch.memory[:len(data)] = data
        self.near.write((self.scratch, 0, len(data)), held.remote, start - held.start).wait()

    def expect_refusal(self, held):
        with fails("remote_access"):
            self.write(held, held.start, os.urandom(held.length))
        self.near.close()
        self.far.close()
        self.near, self.far = pair(self.client)


class Side:
    def __init__(self, name, daemon, chance):
        self.name, self.daemon = name, daemon
        self.memfd = Arena(f"{name}'s memfd", chance.randbytes(ARENA_BYTES), staged=False)
        self.heap = Arena(f"{name}'s heap", chance.randbytes(ARENA_BYTES), staged=True)
        self.open()

    def open(self):
        self.client = connect(self.daemon)
        self.endpoint = self.client.endpoint(**SETTINGS)
        self.leases = []

    def staged(self):
        return [held for held in self.leases if held.arena.staged]


@dataclasses.dataclass(eq=False)
class Move:
    """A write, a read, or a send with its receive."""

    kind: str
    local: Slice
    remote: Slice
    operation: rdmareg.Operation = None
    receive: rdmareg.Operation = None
    doomed: bool = False  # It was cut off before the NIC could begin it.
    final: bytes = None  # Its destination, as of when the NIC was cut off from that.

    def __post_init__(self):
        inbound = self.kind == "read"
        self.destination = self.local if inbound else self.remote
        source = self.remote.held.exposed if inbound else self.local.arena.expected
        self.data = source.get((self.remote if inbound else self.local).start, self.local.length)

    def post(self, near, far):
        if self.kind != "read":
            self.local.copy_in(certain=False)
        if self.kind == "send":
            self.receive = far.receive(self.remote.argument())
            self.operation = near.send(self.local.argument())
        else:
            self.operation = getattr(near, self.kind)(
                self.local.argument(), self.remote.held.remote, self.remote.offset)
        if self.kind != "read":
            self.local.copy_in()

    def record(self, result, may_fail):
        """Tells the model what the operation did, given what it reported."""
        to = self.destination
        assert self.final in (None, to.actual()), f"a {self.kind} landed after it was cut off"
        if self.doomed:
            assert result != "ok", f"a {self.kind} that was cut off reported success"
            return
        received = self.receive and outcome(self.receive) == "ok"
        assert received or may_fail or not self.receive, "a send succeeded and its receive failed"
        to.held.exposed.put(to.start, self.data, certain=result == "ok" or received)
        if self.kind != "write":  # Then the library copies staged bytes on to the program.
            collected = received if self.kind == "send" else result == "ok"
            to.arena.expected.put(to.start, self.data, certain=collected)


@dataclasses.dataclass
class Burst:
    """Operations in flight together. If `stalled`, they wait behind a send that has no receive."""

    near: Side
    far: Side
    stalled: bool
    moves: list = dataclasses.field(default_factory=list)
    others: list = dataclasses.field(default_factory=list)  # Operations that move no bytes.
    dropped: list = dataclasses.field(default_factory=list)
    may_fail: bool = False
    ended: bool = False  # A side has reset or closed.
    near_recovers_alone: bool = False

    def cut_off(self, moves, owns):
        """These moves cannot go on, and the NIC has let go of each Slice for which `owns` holds."""
        self.may_fail = True
        for move in moves:
            move.doomed = self.stalled
            if owns(move.destination) and not move.destination.arena.staged:
                move.final = move.destination.actual()

    def end(self, side):
        self.ended = True
        self.cut_off(self.moves, lambda part: part.arena is side.memfd)


class Walk:
    ACTIONS = {"transfer": 12, "reconnect": 3, "register": 3, "register_tied": 1.5, "release": 1,
               "drop": 1, "close": 0.5, "store": 1, "sync": 3, "sync_ranges": 2}
    DISTURBANCES = {"nothing": 8, "release": 2, "drop": 2, "reset": 2, "close_endpoint": 1,
                    "close_client": 1, "interrupt_wait": 1.5, "interrupt_post": 1.5}

    def __init__(self, daemon, seed):
        self.seed, self.chance = seed, random.Random(seed)
        self.observer = Observer(daemon)
        self.sides = [Side(name, daemon, self.chance) for name in ("left", "right")]
        self.seen = collections.Counter()
        self.join(*self.sides)

    def step(self, number):
        for side in self.sides:
            while len(side.leases) < 2:
                self.register(side, None)
        # Each step has its own seed, so that a race in one does not change all later choices.
        self.chance.seed(f"{self.seed}/{number}")
        near, far = self.chance.sample(self.sides, 2)
        action = self.choose(self.ACTIONS)
        print(f"step {number}: {near.name} does {action}")
        getattr(self, action)(near, far)
        self.seen[action] += 1
        self.compare()

    def compare(self):
        for side in self.sides:
            for held in side.staged():
                held.exposed.check(held.start, self.observer.read(held, held.start, held.length))
            for arena in (side.memfd, side.heap):
                arena.expected.check(0, bytes(arena.memory))
                arena.expected.possible.clear()
            for held in side.leases:
                held.exposed.possible.clear()

    def finish(self):
        self.observer.client.close()
        for side in self.sides:
            side.client.close()
            side.memfd.close()

    def choose(self, weights):
        return self.chance.choices(list(weights), weights.values())[0]

    def slice_of(self, held):
        length = self.chance.randint(1, min(held.length, self.chance.choice([64, 3 * PAGE])))
        return Slice(held.arena, self.chance.randint(held.start, held.end - length), length, held)

    # Connections.

    def join(self, *sides):
        """These sides connect again. Operations of a side that does not may then fail."""
        for side in sides:
            (other,) = set(self.sides) - {side}
            side.endpoint.connect(other.endpoint.address)
        self.sound = set(sides)

    def reconnect(self, near, far):
        sides = self.chance.choice([[near], [near, far]])
        for side in sides:
            if self.chance.random() < 0.5:
                side.endpoint.reset()
        self.join(*sides)
        # The peer must not take the new connection's first packets for duplicates.
        self.run_and_check(Burst(near, far, stalled=False), "nothing")

    # Leases.

    def unleased_range(self, side, arena):
        """New bounds, since leases with the same ones share a key. Many lie within a lease."""
        while True:
            outer = self.chance.choice([Range(arena, 0, ARENA_BYTES), *(
                held for held in side.leases if held.arena is arena and held.length > 2 * PAGE)])
            start, end = sorted(self.chance.sample(range(outer.start, outer.end + 1), 2))
            if all((held.start, held.end) != (start, end) for held in side.leases):
                return Range(arena, start, end - start)

    def hold(self, side, span, lease, exposed):
        assert lease.path == ("staged" if span.arena.staged else "memfd")
        side.leases.append(
            Held(span.arena, span.start, span.length, lease, lease.remote(), exposed))
        return side.leases[-1]

    def stage(self, side, *spans):
        """Registers overlapping parts of the heap in one batch, which gives them one copy."""
        leases = side.client.register([side.heap.memory[span.start:span.end] for span in spans],
                                      "rw", exact=True, allow_staging=True)
        copy = Expected(f"a staging copy of {side.name}'s", side.heap.expected.contents)
        earlier = side.staged()
        added = [self.hold(side, span, lease, copy) for span, lease in zip(spans, leases)]
        for held in added:
            # The library may use an earlier lease's copy, but only if that has the right bytes.
            if sharer := self.find_sharer(held, earlier):
                assert (sharer.exposed.get(held.start, held.length)
                        == copy.get(held.start, held.length)), "a lease began with old bytes"
                held.exposed = sharer.exposed
                self.seen["shared an earlier copy"] += 1

    def find_sharer(self, held, others):
        """One of `others` through which a byte written to `held` shows."""
        for other in filter(held.overlaps, others):
            at = max(held.start, other.start)
            own, theirs = (self.observer.read(each, at, 1) for each in (held, other))
            self.observer.write(held, at, bytes([theirs[0] ^ 1]))
            shows = self.observer.read(other, at, 1) != theirs
            self.observer.write(held, at, own)
            if shows:
                return other
        return None

    def make_room(self, side):
        while len(side.leases) >= MOST_LEASES:
            self.release(side, None)

    def register(self, side, _):
        self.make_room(side)
        span = self.unleased_range(side, self.chance.choice([side.memfd, side.heap]))
        if span.arena.staged:
            self.stage(side, span)
        else:
            lease = side.client.register_fd(side.memfd.fd, span.start, span.length, "rw",
                                            exact=True)
            self.hold(side, span, lease, side.memfd.expected)

    def register_tied(self, side, _):
        """A peer writes through one of two staged leases, and syncing both must keep that."""
        self.make_room(side)
        first, second = (self.unleased_range(side, side.heap) for _ in range(2))
        if not first.overlaps(second) or (first.start, first.end) == (second.start, second.end):
            return
        for batch in self.chance.choice([[(first, second)], [(first,), (second,)]]):
            self.stage(side, *batch)
        written, other = self.chance.sample(side.leases[-2:], 2)
        start = max(first.start, second.start)
        overlap = Range(side.heap, start, min(first.end, second.end) - start)
        data = self.chance.randbytes(overlap.length)
        self.observer.write(written, start, data)
        written.exposed.put(start, data)
        if self.sync_parts(side, "from_peer", [written.whole()]):
            self.sync_parts(side, "from_peer", [other.whole()])
            assert overlap.actual() == data, "a sync undid what a peer wrote through another lease"
            self.seen["tied"] += 1

    def release(self, side, _):
        held = self.chance.choice(side.leases)
        held.lease.release()
        side.leases.remove(held)
        self.observer.expect_refusal(held)

    def drop(self, side, _):
        held = self.chance.choice(side.leases)
        held.lease = None
        side.leases.remove(held)
        side.client.flush()
        self.observer.expect_refusal(held)

    def close(self, side, far):
        held = self.chance.choice(side.leases)
        side.endpoint.receive(self.slice_of(held).argument())
        side.client.close()
        self.observer.expect_refusal(held)
        side.open()
        self.join(side, far)

    # The program's own stores, and syncs.

    def store(self, side, _):
        part = self.slice_of(self.chance.choice(side.leases))
        part.arena.store(part.start, self.chance.randbytes(part.length))

    def sync(self, side, _):
        if side.staged():
            self.sync_parts(side, self.choose(DIRECTIONS),
                            [self.chance.choice(side.staged()).whole()])

    def sync_ranges(self, side, _):
        if side.staged():
            held = self.chance.choice(side.staged())
            parts = [self.slice_of(held) for _ in range(self.chance.randint(1, 3))]
            self.sync_parts(side, self.choose(DIRECTIONS), parts,
                            ranges=[(part.offset, part.length) for part in parts])

    def sync_parts(self, side, direction, parts, **options):
        """Says whether the library did it, rather than refuse to undo another lease's sync."""
        held = parts[0].held
        try:
            held.lease.sync(direction, **options)
        except rdmareg.Error as error:
            assert (error.reason, direction) == ("mismatch", "from_peer"), error
            assert any(other.exposed is not held.exposed and any(map(other.overlaps, parts))
                       for other in side.staged()), "a sync that could undo nothing was refused"
            self.seen["sync refused"] += 1
            return False
        for part in parts:
            (part.copy_in if direction == "to_peer" else part.copy_out)()
        return True

    # Transfers.

    def plan(self, burst, kinds):
        """A Move of new bytes, unless it would share memory with another of the burst."""
        local, remote = (self.slice_of(self.chance.choice(side.leases))
                         for side in (burst.near, burst.far))
        local.length = remote.length = min(local.length, remote.length)
        if any(local.overlaps(move.local) or remote.overlaps(move.remote) for move in burst.moves):
            return None
        kind = self.chance.choice(kinds)
        source = remote if kind == "read" else local
        source.arena.store(source.start, self.chance.randbytes(source.length))
        return Move(kind, local, remote)

    def transfer(self, near, far):
        disturbance = self.choose(self.DISTURBANCES)
        stalled = disturbance == "interrupt_post" or self.chance.random() < 0.3
        if stalled and len(self.sound) < 2:
            self.join(near, far)
        self.run_and_check(Burst(near, far, stalled, may_fail=near not in self.sound), disturbance)

    def run_and_check(self, burst, disturbance):
        results = self.run(burst, disturbance)
        assert burst.may_fail or results <= {"ok"} | TIMED_OUT, f"{results} for no reason"
        burst.moves.clear()  # Their operations keep the leases that were dropped.
        for side, held in burst.dropped:
            side.client.flush()
            self.observer.expect_refusal(held)

    def run(self, burst, disturbance):
        """Posts the burst, disturbs it, records it and mends the connection."""
        near, far, results = burst.near, burst.far, set()
        # The stall would take a send's receive.
        kinds = ["write", "write", "read"] + ([] if burst.stalled else ["send"])
        try:
            if burst.stalled:
                burst.others.append(near.endpoint.send(None))
            for _ in range(self.chance.randint(1, 5)):
                if move := self.plan(burst, kinds):
                    burst.moves.append(move)
                    move.post(near.endpoint, far.endpoint)
        except rdmareg.Error as error:  # An earlier operation has already failed the endpoint.
            results.add(error.reason)
        else:
            print(f"  {[move.kind for move in burst.moves]}, {burst.stalled=}, {disturbance}")
            getattr(self, f"{disturbance}_in_flight")(burst)
            self.seen[f"{disturbance} in flight"] += 1
        if burst.stalled and not burst.ended:
            burst.others.append(far.endpoint.receive(None))

        outcomes = [outcome(move.operation) if move.operation else "flushed"
                    for move in burst.moves]
        results.update(outcomes)
        broken = burst.ended or results != {"ok"}
        if broken:
            # What a failed operation has sent can land until the peer has been reset too.
            self.join(*([near] if burst.near_recovers_alone else [near, far]))
        for operation in burst.others:
            outcome(operation)
        for move, result in zip(burst.moves, outcomes):
            move.record(result, broken or burst.may_fail)
            self.seen[f"{move.kind} {result}"] += 1
        if len(self.sound) == 1 and not broken:
            self.seen["moved after one side connected again"] += 1
        return results

    def nothing_in_flight(self, burst):
        pass

    def lease_in_use(self, burst):
        """A side, a lease of its that the burst uses, and the moves that use it."""
        move = self.chance.choice(burst.moves)
        side, held = self.chance.choice([(burst.near, move.local.held),
                                         (burst.far, move.remote.held)])
        print(f"  of the lease of {held.arena.expected.name}, {held.start} to {held.end}")
        return side, held, [move for move in burst.moves
                            if held in (move.local.held, move.remote.held)]

    def release_in_flight(self, burst):
        side, held, moves = self.lease_in_use(burst)
        try:
            held.lease.release()
        except rdmareg.Error as error:
            assert error.reason == "busy", error
            assert side is burst.near or any(move.receive for move in moves)
            return
        if side is burst.far:
            burst.cut_off(moves, lambda part: part.held is held)
        else:
            assert not burst.stalled or TIMED_OUT, "a lease was released under its operations"
            # Staged bytes that have arrived but not been collected are then reported as stale.
            burst.may_fail |= held.arena.staged
        side.leases.remove(held)
        self.observer.expect_refusal(held)

    def drop_in_flight(self, burst):
        side, held, _ = self.lease_in_use(burst)
        held.lease = None
        side.leases.remove(held)
        burst.dropped.append((side, held))
        burst.may_fail |= side is burst.far

    def reset_in_flight(self, burst):
        side = self.chance.choice([burst.near, burst.far])
        side.endpoint.reset()
        burst.end(side)
        burst.near_recovers_alone = burst.stalled and side is burst.near

    def close_endpoint_in_flight(self, burst):
        side = self.chance.choice([burst.near, burst.far])
        side.endpoint.close()
        burst.end(side)
        side.endpoint = side.client.endpoint(**SETTINGS)

    def close_client_in_flight(self, burst):
        side, held, _ = self.lease_in_use(burst)
        side.client.close()
        burst.end(side)
        self.observer.expect_refusal(held)
        side.open()

    def interrupt_wait_in_flight(self, burst):
        """No completion may be lost, even one that comes with the signal."""
        self.seen["interrupted a wait"] += interrupt(
            lambda: [outcome(move.operation) for move in burst.moves],
            self.chance.uniform(1e-6, 0.0005))

    def interrupt_post_in_flight(self, burst):
        """A write that is interrupted while it waits for room must never happen."""
        near, far = burst.near.endpoint, burst.far.endpoint
        if not (extra := self.plan(burst, ["write"])):
            return
        try:
            while True:
                burst.others.append(near.write(None, None, wait=False))
        except rdmareg.Error as error:
            if error.reason in TIMED_OUT:
                return
            assert error.reason == "busy", error
        assert interrupt(lambda: extra.post(near, far), self.chance.uniform(1e-6, 0.002))
        self.seen["interrupted a post"] += 1


SHORT = tuple(map(int, os.environ.get("RDMAREG_WALK", "9,600" if SOFT else "9,100").split(",")))
LONG = 3, 4000 if SOFT else 200


@pytest.mark.parametrize("seed, steps", [SHORT, pytest.param(*LONG, marks=pytest.mark.slow)])
def test_every_byte_agrees_with_the_model(daemon, seed, steps):
    # A walk that never got anywhere would agree with any model. Some of these depend on a race, so
    # it goes on past its steps until it has met them all.
    wanted = {
        *Walk.ACTIONS, *(f"{name} in flight" for name in Walk.DISTURBANCES), "tied", "write ok",
        "read ok", "send ok", "write flushed", "interrupted a wait", "interrupted a post",
        "moved after one side connected again"}
    walk = Walk(daemon, seed)
    for number in range(steps + 1000):
        if number >= steps and wanted <= set(+walk.seen):
            break
        walk.step(number)
    walk.finish()
    print(walk.seen)
    assert not wanted - set(+walk.seen)
