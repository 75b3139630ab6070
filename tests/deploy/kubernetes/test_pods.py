"""Which tenant a container gets, and what happens to it when its pod goes."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import rdmareg
from tests.deploy.kubernetes.plugin import tenants
from tests.support import DEADLINE, PAGE, wait_until


def tenant_of(client):
    return client.describe().tenant


def test_a_container_gets_a_directory_and_a_labelled_tenant(daemon, plugin, kubelet, enter):
    pod = kubelet.run("red", "worker")
    grant = pod.containers["main"].grant
    assert [(each.name, each.value) for each in grant.environment] == [
        ("RDMAREG_DIR", "/run/rdmareg/default")]
    assert [(each.container_path, each.read_only) for each in grant.mounts] == [
        ("/run/rdmareg/default", True)]
    assert pod.directory.parent == daemon.runtime_dir / "tenants"

    client = enter(pod)
    with client.allocate(PAGE):
        tenant = tenants(daemon)[tenant_of(client)]
    assert tenant["labels"] == {"class": "default", "namespace": "red", "pod": "worker"}
    assert tenant["bytes"] == PAGE
    assert "k8s:default/red/worker:" in daemon.ctl("tenants").stdout


def test_a_class_sets_quota_and_nics_through_a_reload(start_daemon, start_plugin, kubelet, enter):
    daemon = start_daemon("defaults.limits.names = 5", devices=["soft"] * 3)
    start_plugin(daemon, 'classes.default = {devices = ["soft1", "soft2"], limits.bytes = "1Mi"}')
    kubelet.wait_for_capacity(128)
    client = enter(kubelet.run("red", "worker", slots=["soft2-0"]))

    daemon.config_path.write_text('[defaults]\nlimits = {names = 7, bytes = "1Gi"}')
    daemon.ctl("reload")
    assert client.quota()["names"].limit == 7  # What the class leaves open follows the daemon.
    assert tenants(daemon)[tenant_of(client)]["labels"]["pod"] == "worker"
    assert [device.name for device in client.devices()] == ["soft2", "soft1"]  # Its slot's first.
    for size, devices, reason in [(2 << 20, None, "quota"), (PAGE, ["soft0"], "denied")]:
        with pytest.raises(rdmareg.Error) as refusal:
            client.allocate(size, devices=devices)
        assert refusal.value.reason == reason
    client.allocate(1 << 20).release()


def test_the_quota_grows_with_the_slots(daemon, start_plugin, kubelet, enter):
    start_plugin(daemon, 'classes.default.limits = {bytes = "1Mi", leases = "unlimited"}')
    quota = enter(kubelet.run("red", "worker", slots=["soft0-0", "soft0-1", "soft0-2"])).quota()
    assert quota["bytes"].limit == 3 << 20
    assert quota["leases"].limit == 2**64 - 1


@pytest.mark.parametrize("scope, groups, labels", [
    ("container", [0, 1, 2, 3], {"namespace": "red", "pod": "a", "container": "main"}),
    ("pod", [0, 0, 2, 3], {"namespace": "red", "pod": "a"}),
    ("namespace", [0, 0, 0, 3], {"namespace": "red"}),
])
def test_the_scope_says_who_shares_a_tenant(
        daemon, start_plugin, kubelet, enter, scope, groups, labels):
    start_plugin(daemon, f'classes.default.scope = "{scope}"')
    places = [*kubelet.run("red", "a", ["main", "side"]).containers.values(),
              kubelet.run("red", "b"), kubelet.run("blue", "a")]
    names = [tenant_of(enter(place)) for place in places]
    assert [names.index(name) for name in names] == groups
    assert len({place.directory for place in places}) == 4
    assert tenants(daemon)[names[0]]["labels"] == {"class": "default", **labels}


def test_a_handshake_waits_until_the_tenant_is_settled(daemon, plugin, kubelet, enter):
    pod = kubelet.add("red", "worker")
    kubelet.informed = False
    kubelet.allocate(pod)
    with ThreadPoolExecutor() as pool:
        early = pool.submit(enter, pod)
        kubelet.let_plugin_look(rounds=10)
        assert not early.done()
        kubelet.informed = True
        assert tenant_of(early.result(DEADLINE)).startswith("k8s:default/red/worker:")


def test_init_containers_share_their_pods_tenant(plugin, kubelet, enter):
    pod = kubelet.add("red", "worker")
    first = kubelet.allocate(pod, "first", ["soft0-0", "soft0-1"], init=True)
    second = kubelet.allocate(pod, "second", ["soft0-0"], init=True)
    main = kubelet.allocate(pod, "main", ["soft0-0"])
    kubelet.let_plugin_look()  # In the middle of the admission.
    side = kubelet.allocate(pod, "side", ["soft0-1"])

    names = set()
    for container in (first, second, main, side):
        kubelet.prepare(container)
        with enter(container) as client:
            names.add(tenant_of(client))
    assert len(names) == 1 and names.pop().startswith("k8s:default/red/worker:")


def test_an_init_container_alone_has_a_tenant_of_its_own(daemon, start_plugin, kubelet, enter):
    start_plugin(daemon, 'classes.default.scope = "namespace"')
    pod = kubelet.run("red", "worker", slots=["soft0-0"], init=True)
    client = enter(pod)
    assert tenants(daemon)[tenant_of(client)]["labels"] == {"class": "default"}

    kubelet.delete(pod)
    successor = kubelet.run("blue", "worker", slots=["soft0-0"])
    assert not pod.directory.exists()
    assert tenant_of(enter(successor)) == "k8s:default/blue"


def test_a_lone_init_containers_tenant_goes_once_its_slot_is_offered(daemon, plugin, kubelet):
    leaving = kubelet.run("red", "leaving", slots=["soft0-8"], init=True)
    staying = kubelet.run("red", "staying", slots=["soft0-9"], init=True)
    kubelet.delete(leaving)

    unrelated = kubelet.run("blue", "unrelated")
    assert unrelated.containers["main"].slots != ["soft0-8"]
    assert not leaving.directory.exists()
    assert staying.directory.exists() and len(tenants(daemon)) == 2

    kubelet.delete(staying)
    kubelet.run("blue", "next")
    assert not staying.directory.exists()


def test_a_pod_that_has_gone_leaves_nothing(daemon, plugin, kubelet, enter, spawn):
    leaving, staying = kubelet.run("red", "leaving"), kubelet.run("red", "staying")
    kept = enter(staying).allocate(PAGE)
    process = spawn(env={"RDMAREG_DIR": leaving.directory})
    process.run("client = rdmareg.connect(); lease = client.allocate(PAGE)")

    kubelet.delete(leaving)
    kubelet.let_plugin_look()
    assert process.run("lease.rkey") is not None  # Deleted by force, and still shutting down.
    process.kill()
    wait_until(lambda: [each["labels"]["pod"] for each in tenants(daemon).values()] == ["staying"])
    assert not leaving.directory.exists()
    assert daemon.totals()["regions"] == 1 and kept.rkey is not None


def test_a_client_that_outstays_its_pod_is_cut_off(daemon, start_plugin, kubelet, enter):
    start_plugin(daemon, args=["--grace=200ms"])
    pod = kubelet.run("red", "worker")
    lease = enter(pod).allocate(PAGE)
    kubelet.let_plugin_look()
    kubelet.delete(pod)
    daemon.wait_for(clients=0, regions=0)
    with pytest.raises(rdmareg.Error):
        lease.rkey


@pytest.mark.parametrize("slot", ["soft0-0", "soft0-1"])
def test_a_new_pod_of_the_same_name_is_another_tenant(daemon, plugin, kubelet, enter, slot):
    old = kubelet.run("red", "web-0", slots=["soft0-0"])
    client = enter(old)
    name = tenant_of(client)

    plugin.stop(signal.SIGKILL)  # So that it never sees the slot free.
    kubelet.wait_for_capacity(0)
    kubelet.delete(old)
    plugin.command.append("--grace=1h")
    plugin.start()
    new = kubelet.run("red", "web-0", slots=[slot])

    assert new.directory != old.directory
    assert tenant_of(enter(new)) != name
    if slot != "soft0-0":
        kubelet.run("blue", "other", slots=["soft0-0"])
    assert not old.directory.exists()
    with pytest.raises(rdmareg.Error):
        client.allocate(PAGE)


def test_a_pod_that_never_ran_cannot_link_two_others(plugin, kubelet, enter):
    rejected = kubelet.add("gray", "rejected")
    kubelet.allocate(rejected, slots=["soft0-0", "soft0-1"], init=True)
    kubelet.delete(rejected)
    unlisted = kubelet.add("blue", "worker")
    kubelet.delete(unlisted)
    container = kubelet.allocate(unlisted, slots=["soft0-1"])
    kubelet.run("red", "worker", slots=["soft0-0"])

    kubelet.pods.append(unlisted)
    kubelet.prepare(container)
    assert tenant_of(enter(container)).startswith("k8s:default/blue/worker:")
