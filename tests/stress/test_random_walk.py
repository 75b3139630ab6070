"""Seeded walks of client and operator actions, with faults, compared with the model at each step.

RDMAREG_WALK=SEED,STEPS runs another walk in place of the short one.
"""

import collections
import contextlib
import dataclasses
import os
import random
import signal

import pytest
import rdmareg

from tests.stress.model import SEGMENT, Model, Refusal, Region, Want
from tests.support import DEADLINE, PAGE, memfd

TENANTS = ("red", "blue")
BUFFER_BYTES = 6 * PAGE


@dataclasses.dataclass(eq=False)
class Actor:
    tenant: str
    client: rdmareg.Client
    number: int  # As the operator knows it.
    leases: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class Held:
    lease: rdmareg.Lease
    want: Want
    devices: list


def policy(limits):
    table = ", ".join(f"{name} = {limit}" for name, limit in limits.items())
    return "".join(f"[tenants.{name}]\ndirectory = true\nlimits = {{ {table} }}\n"
                   for name in TENANTS)


class Walk:
    WEIGHTS = {"connect": 4, "close": 1, "register": 24, "release": 10, "transfer": 10,
               "create_name": 3, "open_name": 3, "remove_name": 1, "revoke_region": 3,
               "revoke_client": 1, "revoke_tenant": 0.4, "drain": 3, "reload": 2, "restart": 0.4}

    def __init__(self, start_daemon, faults, seed):
        self.chance, self.model, self.faults = random.Random(seed), Model(), faults
        self.daemon = start_daemon(policy(self.model.limits), devices=[
            f"soft:faults={faults},max_region={SEGMENT['soft0']}", "soft"])
        self.contents = {memfd(BUFFER_BYTES): bytearray(BUFFER_BYTES) for _ in range(2)}
        self.actors = []
        self.grants = []  # (region id, Want, Remote) of each writable lease, live or not.
        self.seen = collections.Counter()

    def step(self):
        (action,) = self.chance.choices(list(self.WEIGHTS), self.WEIGHTS.values())
        if not self.actors or action == "connect":
            self.connect()
        else:
            getattr(self, action)(self.chance.choice(self.actors))
        self.seen[action] += 1
        self.compare()

    def compare(self):
        live = self.model.holders()
        expected = {"clients": len(self.actors), "regions": len(self.model.regions),
                    "leases": len(live),
                    "bytes": sum(self.model.use(tenant)["bytes"] for tenant in TENANTS)}
        assert self.daemon.totals() == expected
        for actor in self.actors:
            assert [held.lease.valid for held in actor.leases] == [
                held in live for held in actor.leases]
            quota = actor.client.quota()
            assert self.model.use(actor.tenant) == {name: quota[name].used
                                                    for name in self.model.limits}
        for fd, contents in self.contents.items():
            assert os.pread(fd, BUFFER_BYTES, 0) == contents

    def finish(self):
        for actor in self.actors:
            actor.client.close()
        for tenant in TENANTS:
            self.daemon.ctl("revoke", "tenant", tenant)
        for fd in self.contents:
            os.close(fd)

    @contextlib.contextmanager
    def fault(self, call, rule=""):
        (self.faults / f"fail_{call}").write_text(rule)
        try:
            yield
        finally:
            (self.faults / f"fail_{call}").unlink()

    def expect(self, reason, call):
        with pytest.raises(rdmareg.Error) as failure:
            call()
        assert failure.value.reason in ({reason} if isinstance(reason, str) else reason), failure
        self.seen[f"refused as {failure.value.reason}"] += 1

    def acquire(self, actor, devices, want, call):
        """Returns the plan and the result of `call`, or None twice where that rightly fails."""
        try:
            plan = self.model.plan(actor.tenant, devices, want)
        except Refusal as refusal:
            self.expect(set(refusal.args), call)
            return None, None
        made = plan.get("soft0")
        if isinstance(made, Region) and self.chance.random() < 0.3:
            # Each segment fails in turn, and the model must not notice.
            for segment in range(made.keys):
                with self.fault("register", f"skip={segment}"):
                    self.expect("device", call)
            if "soft0" not in {region.device for region in self.model.regions.values()
                               if region.tenant == actor.tenant}:
                # Unless a client still holds the tenant's domain, making it fails.
                with self.fault("create"), self.fault("register"):
                    self.expect("device", call)
            self.compare()
        return plan, call()

    def connect(self):
        tenant = self.chance.choice(TENANTS)
        directory = self.daemon.runtime_dir / "tenants" / tenant
        if tenant in self.model.drained:
            self.expect("draining", lambda: rdmareg.connect(directory))
        elif len(self.actors) < 5:
            client = rdmareg.connect(directory, timeout=DEADLINE)
            self.actors.append(Actor(tenant, client, self.newest_client()))

    def newest_client(self):
        return max(client["id"] for client in self.daemon.json("clients")["clients"])

    def close(self, actor):
        actor.client.close()
        self.actors.remove(actor)
        for held in actor.leases:
            self.model.release(held)
        self.daemon.wait_for(clients=len(self.actors))

    def register(self, actor):
        # Few distinct bounds, so that hits are common.
        edges = sorted(self.chance.sample([0, 100, PAGE, 3 * PAGE + 8, BUFFER_BYTES], 2))
        want = Want(self.chance.choice(list(self.contents)), edges[0], edges[1] - edges[0],
                    self.chance.choice(["r", "w"]), self.chance.random() < 0.5,
                    self.chance.random() < 0.1)
        devices = self.chance.choice([["soft0"], ["soft0"], ["soft1"], ["soft1", "soft0"]])
        plan, lease = self.acquire(actor, devices, want, lambda: actor.client.register_fd(
            want.buffer, want.offset, want.length, want.access, exact=want.exact,
            exclusive=want.exclusive, devices=devices))
        if plan:
            actor.leases.append(Held(lease, want, devices))
            self.model.grant(actor.leases[-1], plan, lease.regions)
            self.seen["hits"] += sum(not isinstance(part, Region) for part in plan.values())
            if want.access == "w" and "soft0" in devices:
                self.grants.append((lease.regions["soft0"], want, lease.remote("soft0")))

    def release(self, actor):
        if not actor.leases:
            return
        held = actor.leases.pop(self.chance.randrange(len(actor.leases)))
        last = any(region.device == "soft0" and region.holders == {held}
                   for region in self.model.regions.values())
        if last and self.chance.random() < 0.2:
            with self.fault("deregister"):
                self.expect("device", held.lease.release)
            self.model.release(held, sticks=["soft0"])
        else:
            held.lease.release()
            self.model.release(held)

    def transfer(self, actor):
        """Writes with a key that was once granted. It must work only if it is live and our own."""
        scratch = Want(object(), 0, PAGE, "")
        plan, source = self.acquire(actor, ["soft0"], scratch,
                                    lambda: actor.client.allocate(PAGE, devices="soft0"))
        if not plan:
            return
        with source:
            if self.grants:
                self.write(actor, source, *self.chance.choice(self.grants[-8:]))

    def write(self, actor, source, number, want, remote):
        def endpoint():
            return actor.client.endpoint(device="soft0")

        for step in range(2 if self.chance.random() < 0.3 else 0):
            with self.fault("create", f"skip={step}"):  # The completion queue, then the pair.
                self.expect("device", endpoint)
        with endpoint() as near, endpoint() as far:
            if self.chance.random() < 0.3:
                with self.fault("connect"):
                    self.expect("device", lambda: near.connect(far.address))
            near.connect(far.address)
            far.connect(near.address)
            data = self.chance.randbytes(min(want.length, 64))
            source.memory[:len(data)] = data
            offset = self.chance.randrange(want.length - len(data) + 1)
            write = near.write((source, 0, len(data)), remote, offset)
            if number in self.model.regions and self.model.regions[number].tenant == actor.tenant:
                write.wait()
                start = want.offset + offset
                self.contents[want.buffer][start:start + len(data)] = data
                self.seen["writes"] += 1
            else:
                self.expect("remote_access", write.wait)

    def pick_name(self, actor):
        """A name, what stands for it in the model, and whether it exists."""
        name = self.chance.choice(["a", "b"])
        return name, (actor.tenant, name), (actor.tenant, name) in self.model.holders()

    def create_name(self, actor):
        name, holder, exists = self.pick_name(actor)
        if exists:
            return
        plan, made = self.acquire(actor, ["soft0"], Want(object(), 0, PAGE),
                                  lambda: actor.client.create(name, PAGE, "r", devices="soft0"))
        if plan:
            with made:
                made.memory[:3] = actor.tenant[:3].encode()
                made.commit()
                self.model.grant(holder, plan, made.regions)

    def open_name(self, actor):
        name, holder, exists = self.pick_name(actor)
        if self.model.drained & {actor.tenant, "soft0"}:
            return
        if not exists:
            # For a while, the daemon remembers why a name went.
            return self.expect({"not_found", "revoked"}, lambda: actor.client.open(name))
        with actor.client.open(name) as found:
            assert found.memory[:3] == actor.tenant[:3].encode()
            assert list(found.regions.values()) == self.model.held_by(holder)

    def remove_name(self, actor):
        name, holder, exists = self.pick_name(actor)
        if exists:
            actor.client.remove(name)
            self.model.release(holder)

    def revoke_region(self, _):
        if self.model.regions:
            number = self.chance.choice(sorted(self.model.regions))
            self.daemon.ctl("revoke", "region", number)
            self.model.revoke([number])

    def revoke_client(self, actor):
        self.daemon.ctl("revoke", "client", actor.number)
        self.model.revoke([number for held in actor.leases for number in self.model.held_by(held)])
        self.dismiss([actor])

    def revoke_tenant(self, actor):
        self.daemon.ctl("revoke", "tenant", actor.tenant)
        self.model.revoke([number for number, region in self.model.regions.items()
                           if region.tenant == actor.tenant])
        self.dismiss([other for other in self.actors if other.tenant == actor.tenant])

    def dismiss(self, actors):
        for actor in actors:
            assert not any(held.lease.valid for held in actor.leases)
            actor.client.close()
            self.actors.remove(actor)

    def drain(self, _):
        if self.model.drained:
            name = self.model.drained.pop()
            self.daemon.ctl("undrain", "tenant" if name in TENANTS else "device", name)
        elif self.chance.random() < 0.4:
            name = self.chance.choice([self.actors[0].tenant, *SEGMENT])
            self.daemon.ctl("drain", "tenant" if name in TENANTS else "device", name)
            self.model.drained.add(name)
        if not self.actors[1:] and self.model.drained & set(TENANTS):
            self.drain(None)  # Or the walk could be left with nobody who may connect.

    def reload(self, _):
        self.model.limits = self.chance.choice([
            {"bytes": 8 * PAGE, "regions": 1000}, {"bytes": 1 << 30, "regions": 12},
            Model().limits, Model().limits])
        self.daemon.config_path.write_text(policy(self.model.limits))
        self.daemon.ctl("reload")

    def restart(self, _):
        """Each client reconnects, and gets back the leases that were live and no others."""
        while self.model.drained:  # A drain would outlast the restart, and keep clients out.
            self.drain(None)
        live, self.model, self.grants = self.model.holders(), Model(), []
        self.daemon.config_path.write_text(policy(self.model.limits))
        self.daemon.restart(self.chance.choice([signal.SIGKILL, signal.SIGTERM]))
        for actor in self.actors:
            assert not any(held.lease.valid for held in actor.leases)
            actor.client.reconnect()
            actor.number = self.newest_client()
            # Lease ids rise, so they give the order in which the library registered.
            for held in sorted(live.intersection(actor.leases), key=lambda held: held.lease.id):
                plan = self.model.plan(actor.tenant, held.devices, held.want)
                self.model.grant(held, plan, held.lease.regions)


SHORT = tuple(map(int, os.environ.get("RDMAREG_WALK", "1,500").split(",")))


@pytest.mark.parametrize("seed, steps", [
    SHORT, *(pytest.param(seed, 2000, marks=pytest.mark.slow) for seed in (2, 3))])
@pytest.mark.native("a memfd's blocks are the host's pages")
def test_the_daemon_agrees_with_the_model(start_daemon, tmp_path, seed, steps):
    walk = Walk(start_daemon, tmp_path, seed)
    for _ in range(steps):
        walk.step()
    walk.finish()
    print(walk.seen)
    # A walk that never got anywhere would agree with any model.
    assert {"hits", "writes", "refused as quota", "refused as device",
            "refused as remote_access", "refused as draining"} <= set(+walk.seen)
