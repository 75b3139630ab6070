"""What the daemon should hold, worked out by brute force and with none of its code."""

import dataclasses
import itertools

from tests.support import PAGE

SEGMENT = {"soft0": 2 * PAGE, "soft1": 1 << 40}  # The most that each device takes under one key.


class Refusal(Exception):
    """The request should fail with one of these reasons."""


@dataclasses.dataclass(frozen=True)
class Want:
    buffer: object
    offset: int
    length: int
    access: str = "r"
    exact: bool = False
    exclusive: bool = False


@dataclasses.dataclass(eq=False)
class Region:
    tenant: str
    device: str
    want: Want
    holders: set = dataclasses.field(default_factory=set)  # With none, the region is stuck.

    @property
    def pages(self):
        first, last = self.want.offset, self.want.offset + self.want.length - 1
        return range(first // PAGE, last // PAGE + 1)

    @property
    def keys(self):
        most = SEGMENT[self.device]
        return 1 if self.want.length <= most else -(-len(self.pages) * PAGE // most)

    def serves(self, tenant, device, want):
        own = self.want
        if not self.holders or own.exclusive or want.exclusive:
            return False
        if (tenant, device, want.buffer, want.access) != (
                self.tenant, self.device, own.buffer, own.access):
            return False
        if want.exact:
            return (want.offset, want.length) == (own.offset, own.length)
        return own.offset <= want.offset and want.offset + want.length <= own.offset + own.length


class Model:
    def __init__(self):
        self.regions = {}  # By the daemon's id.
        self.drained = set()  # Tenants and devices.
        self.limits = {"bytes": 1 << 30, "regions": 1000}

    def use(self, tenant, extra=()):
        regions = [r for r in itertools.chain(self.regions.values(), extra) if r.tenant == tenant]
        pages = {(region.want.buffer, page) for region in regions for page in region.pages}
        return {"bytes": len(pages) * PAGE, "regions": sum(region.keys for region in regions)}

    def plan(self, tenant, devices, want):
        """For each device: the ids of the regions that may serve, or else the Region to make."""
        reasons = {"draining"} if self.drained & {tenant, *devices} else set()
        plan, made = {}, []
        for device in devices:
            plan[device] = {number for number, region in self.regions.items()
                            if region.serves(tenant, device, want)}
            if plan[device]:
                continue
            before = self.use(tenant, made)
            made.append(Region(tenant, device, want))
            plan[device] = made[-1]
            if any(used > max(self.limits[name], before[name])
                   for name, used in self.use(tenant, made).items()):
                reasons.add("quota")
        if reasons:
            raise Refusal(*reasons)
        return plan

    def grant(self, holder, plan, granted):
        """Checks the regions that the daemon chose against the plan."""
        assert granted.keys() == plan.keys()
        for device, number in granted.items():
            if isinstance(plan[device], Region):
                assert number not in self.regions, "a region was shared that must not be"
                self.regions[number] = plan[device]
            else:
                assert number in plan[device], "a region was not shared that should be"
            self.regions[number].holders.add(holder)

    def held_by(self, holder):
        return [number for number, region in self.regions.items() if holder in region.holders]

    def release(self, holder, sticks=()):
        for number in self.held_by(holder):
            region = self.regions[number]
            region.holders.remove(holder)
            if not region.holders and region.device not in sticks:
                del self.regions[number]

    def revoke(self, numbers):
        """Returns the holders that lose their leases."""
        losers = set().union(*(self.regions.pop(number).holders for number in set(numbers)))
        for holder in losers:
            self.release(holder)
        return losers

    def holders(self):
        return set().union(*(region.holders for region in self.regions.values()))
