"""Which named buffers outlive their pod, and who finds them."""

import pytest

import rdmareg
from tests.deploy.kubernetes.plugin import tenants
from tests.names.test_store import Managed
from tests.support import OUT, PAGE, pattern, wait_until

NAMESPACE = 'classes.default.scope = "namespace"\n'
# The stand-in library's first two GPUs.
GPUS = [f"GPU-{b * 4}-{b * 2}-{b * 2}-{b * 2}-{b * 6}" for b in ("c0", "c1")]
PCI_ADDRESSES = ["0000:1a:00.0", "0000:2a:00.0"]


def publish(client, name, **options):
    with client.create(name, PAGE, **options) as made:
        made.memory[:] = pattern(PAGE)
        made.commit()


def names_of(client):
    return [info.name for info in client.names()]


def end(kubelet, pod):
    kubelet.let_plugin_look()
    kubelet.delete(pod)
    wait_until(lambda: not pod.directory.exists(), "the pod's directory to go")


def test_a_pods_names_outlive_its_container_and_go_with_it(daemon, plugin, kubelet, enter):
    old = kubelet.run("red", "web-0", slots=["soft0-0"])
    with enter(old) as client:
        publish(client, "weights")
    kubelet.prepare(old.containers["main"])
    with enter(old) as client:
        assert names_of(client) == ["weights"]

    kubelet.delete(old)
    with pytest.raises(rdmareg.Error) as missing:
        enter(kubelet.run("red", "web-0", slots=["soft0-0"])).open("weights")
    assert missing.value.reason == "not_found"
    daemon.wait_for(names=0, regions=0, bytes=0)


def test_a_replacement_pod_finds_its_namespaces_names(daemon, start_plugin, kubelet, enter):
    plugin = start_plugin(daemon, NAMESPACE)
    old = kubelet.run("red", "old", slots=["soft0-0"])
    with enter(old) as client:
        publish(client, "weights")
    end(kubelet, old)
    plugin.stop()
    kubelet.wait_for_capacity(0)
    plugin.start()

    assert names_of(enter(kubelet.run("blue", "stranger", slots=["soft0-0"]))) == []
    client = enter(kubelet.run("red", "new"))
    with client.open("weights") as found:
        assert bytes(found.memory) == pattern(PAGE)
    client.remove("weights")


def test_a_namespaces_tenant_lasts_until_its_names_expire(daemon, start_plugin, kubelet, enter):
    start_plugin(daemon, NAMESPACE + 'classes.default.max_name_ttl = "1s"')
    pod = kubelet.run("red", "worker")
    with enter(pod) as client:
        publish(client, "weights", ttl=3600)
    end(kubelet, pod)
    wait_until(lambda: not tenants(daemon), "the tenant to go")
    assert daemon.status()["names"] == 0


@pytest.fixture
def service():
    """A daemon with a descriptor store, as in host mode. Only a class lets a tenant have names."""
    with Managed() as daemon:
        daemon.config_path.write_text("defaults.limits.names = 0")
        daemon.ctl("reload")
        yield daemon


def test_a_hosts_daemon_keeps_names_through_its_restart(service, start_plugin, kubelet, enter):
    start_plugin(service, NAMESPACE + "classes.default.limits.names = 1")
    old = kubelet.run("red", "old")
    with enter(old) as client:
        publish(client, "weights")
    end(kubelet, old)
    service.restart()

    client = enter(kubelet.run("red", "new", slots=["soft0-1"]))
    with client.open("weights") as found:
        assert bytes(found.memory) == pattern(PAGE)
    client.remove("weights")


def publish_on_gpus(spawn, pod, prefix=""):
    """Leaves the names "gpu0", "gpu1" and "host"."""
    process = spawn(env={"RDMAREG_DIR": pod.directory, "LD_LIBRARY_PATH": OUT / "test/cuda",
                         "STANDIN_GPUS": 2})
    process.run("""
        import ctypes
        assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
        with rdmareg.connect() as client:
            for name, gpu in [("gpu0", 0), ("gpu1", 1), ("host", None)]:
                client.create(prefix + name, 2 << 20, gpu=gpu).commit()
    """, prefix=prefix)


def test_gpu_names_go_with_the_pod_that_made_them(daemon, start_plugin, kubelet, enter, spawn):
    start_plugin(daemon, NAMESPACE)
    leaving, staying = kubelet.run("red", "leaving"), kubelet.run("red", "staying")
    publish_on_gpus(spawn, leaving, "leaving-")
    publish_on_gpus(spawn, staying, "staying-")
    end(kubelet, leaving)

    client = enter(staying)
    left = ["leaving-host", "staying-gpu0", "staying-gpu1", "staying-host"]
    wait_until(lambda: names_of(client) == left, lambda: f"{left}, not {names_of(client)}")
    with pytest.raises(rdmareg.Error, match="went with the pod that made it"):
        client.open("leaving-gpu0")
    for name in left:
        client.remove(name)


@pytest.mark.parametrize("ids", [GPUS, [f"{uuid}::3" for uuid in GPUS], PCI_ADDRESSES])
def test_kept_gpu_names_go_when_another_tenant_gets_the_gpu(
        daemon, start_plugin, kubelet, enter, spawn, ids):
    start_plugin(daemon, NAMESPACE + "classes.default.keep_gpu_names = true")
    old = kubelet.run("red", "old", gpus=ids)
    publish_on_gpus(spawn, old)
    end(kubelet, old)
    client = enter(kubelet.run("red", "new", gpus=ids[:1]))
    kubelet.let_plugin_look()
    assert names_of(client) == ["gpu0", "gpu1", "host"]

    kubelet.add("blue", "uses-no-rdma", gpus=ids)  # It shares the first GPU, and has the second.
    wait_until(lambda: names_of(client) == ["gpu0", "host"], lambda: f"not {names_of(client)}")
    with pytest.raises(rdmareg.Error, match="its GPU was given to another tenant"):
        client.open("gpu1")
    for name in names_of(client):
        client.remove(name)


def test_kept_gpu_names_go_to_another_tenant_of_the_same_namespace(
        daemon, start_plugin, kubelet, enter, spawn):
    start_plugin(daemon, NAMESPACE + "classes.default.keep_gpu_names = true\n[classes.other]",
                 args=["--grace=100s"])  # A pod has a tenth of that to get our resource.
    old = kubelet.run("red", "old", gpus=GPUS)
    publish_on_gpus(spawn, old)
    end(kubelet, old)

    replacement = kubelet.add("red", "replacement", gpus=GPUS[:1])
    kubelet.let_plugin_look()  # It has its GPU, and not yet our resource.
    kubelet.prepare(kubelet.allocate(replacement))
    kubelet.run("red", "stranger", gpus=GPUS[1:], resource="rdmareg.io/other")
    client = enter(replacement)
    wait_until(lambda: names_of(client) == ["gpu0", "host"], lambda: f"not {names_of(client)}")
    for name in names_of(client):
        client.remove(name)
