"""The client's cache, on memory that the library allocates."""

import pytest

import rdmareg
from tests.client.helpers import MIB, refused, revoke, stopped
from tests.support import PAGE


def pages(block, count):
    return [block.memory[i * PAGE:(i + 1) * PAGE] for i in range(count)]


def test_a_hit_does_not_involve_the_daemon(daemon, client):
    block = client.allocate(MIB, "r")
    with stopped(daemon), client.register(block.memory[1000:1100], "r") as hit:
        assert (hit.address, hit.length, hit.rkey) == (block.address + 1000, 100, block.rkey)
        assert hit.pointer == block.pointer + 1000 and not hit.exact
    statistics = client.statistics()
    assert (statistics.hits, statistics.misses, statistics.registrations) == (1, 0, 1)


@pytest.mark.parametrize("options", [
    {"access": ""}, {"access": "rw", "exact": False}, {"access": "r", "exact": True},
    {"access": "r", "relaxed": True}, {"access": "r", "local_write": False},
    {"access": "r", "exclusive": True}], ids=str)
def test_keys_of_another_kind_are_no_hit(client, options):
    block = client.allocate(MIB, "r")
    assert client.lookup(block.memory[:100], **options) is None
    assert client.register(block.memory[:100], **options).rkey != block.rkey


def test_writable_slices_of_one_page_each_get_their_own_bounds(daemon, client):
    block = client.allocate(2 * PAGE)
    cuts = [(0, 100), (100, 200), (PAGE - 50, PAGE + 50)]
    leases = client.register([block.memory[start:end] for start, end in cuts], "w")
    regions = daemon.json("regions")["regions"]
    assert sorted((r["offset"], r["offset"] + r["bytes"]) for r in regions if r["access"]) == cuts
    assert client.register(block.memory[100:200], "w").id == leases[1].id
    assert client.lookup(block.memory[100:199], "w") is None


def test_a_batch_registers_each_allocation_once(client):
    blocks = [client.allocate(100 * PAGE) for _ in range(3)]
    views = [view for block in blocks for view in pages(block, 100)]
    leases = client.register(views, "r")
    assert client.quota()["leases"].used == 2 * len(blocks)
    assert [lease.address - leases[0].address for lease in leases[:100]] == [
        i * PAGE for i in range(100)]
    assert (client.statistics().misses, client.statistics().hits) == (3, 297)


def test_without_keep_the_last_release_ends_the_region_whichever_it_is(client):
    block = client.allocate(MIB)
    first, second = (client.register(view, "r") for view in pages(block, 2))
    first.release()
    assert second.valid and client.quota()["regions"].used == 2
    second.release()
    assert client.quota()["regions"].used == 1 and client.lookup(block.memory, "r") is None


def test_keep_lasts_until_a_flush_which_spares_what_is_in_use(client):
    block = client.allocate(MIB)
    idle, busy = pages(block, 2)
    rkey = client.register(idle, "w", keep=True).rkey
    held = client.register(busy, "w")
    client.register(busy, "w", keep=True).release()
    assert client.lookup(idle, "w").rkey == rkey and client.statistics().kept_count == 2

    client.flush()
    assert client.lookup(idle, "w") is None and held.valid and block.valid
    assert client.quota()["regions"].used == 2
    held.release()
    assert client.quota()["regions"].used == 1


@pytest.mark.parametrize("bound", [{"keep_count": 4}, {"keep_bytes": 4 * PAGE}], ids=str)
def test_keep_is_bounded_and_favours_what_is_used(daemon, bound):
    with rdmareg.connect(daemon.client_dir, **bound) as client:
        block = client.allocate(32 * PAGE)
        *cold, hot = pages(block, 21)
        for view in cold[:10]:
            client.register(view, "w", keep=True).release()
        for view in cold[10:]:
            client.register(hot, "w", keep=True).release()
            client.register(view, "w", keep=True).release()
        statistics = client.statistics()
        assert (statistics.kept_count, statistics.kept_bytes) == (4, 4 * PAGE)
        assert (statistics.misses, statistics.evictions, statistics.hits) == (21, 17, 9)
        assert client.quota()["regions"].used == 5


def test_kept_leases_make_way_when_the_quota_is_reached(start_daemon):
    with rdmareg.connect(start_daemon("[defaults]\nlimits.regions = 4\n").client_dir) as client:
        block = client.allocate(MIB)
        for view in pages(block, 10):
            client.register(view, "w", keep=True).release()
        with refused("quota", "regions"):
            client.register(pages(block, 4), "w")


def test_releasing_an_allocation_drops_what_is_kept_of_it(client):
    block = client.allocate(MIB)
    view = block.memory
    client.register(view, "r", keep=True).release()
    part = client.register(view[:8], "w")
    block.release()
    assert client.lookup(view, "r") is None and client.quota()["regions"].used == 1
    part.memory[:] = b"still ok"
    assert view[:8] == b"still ok"


def test_a_revoked_region_is_a_miss_without_any_event_being_processed(daemon, client):
    block = client.allocate(MIB)
    gone, spared = pages(block, 2)
    client.register(spared, "w", keep=True).release()
    with client.register(gone, "w", keep=True) as lease:
        address = lease.address
        revoke(daemon, lease)
    assert client.lookup(gone, "w") is None and client.lookup(spared, "w") is not None
    assert client.register(gone, "w").address != address


def test_a_hit_gives_its_keys_only_while_they_live(daemon, client):
    gone, spared = client.allocate(MIB, "r"), client.allocate(MIB, "r")
    hit, other = (client.register(block.memory[PAGE:2 * PAGE], "r") for block in (gone, spared))
    assert (hit.rkey, hit.address) == (gone.rkey, gone.address + PAGE)
    revoke(daemon, gone)
    for _ in range(2):  # Before the client has fetched the revocation, and after.
        with refused("revoked"):
            hit.rkey
    assert other.rkey == spared.rkey
    other = client.register(spared.memory, "r")
    daemon.kill()
    with refused("stale"):
        other.rkey


def test_a_dead_daemon_is_no_hit(daemon, client):
    block = client.allocate(MIB, "r")
    daemon.kill()
    with refused("unavailable"):
        client.register(block.memory, "r")
