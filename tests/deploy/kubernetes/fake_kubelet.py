"""A kubelet's side of the device plugin and PodResources APIs, with the habits of the real one."""

import contextlib
import dataclasses
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from tests.support import DEADLINE, ROOT, public_folder, wait_until

with tempfile.TemporaryDirectory() as _generated:
    subprocess.run(
        ["protoc", f"--python_out={_generated}", f"--grpc_out={_generated}",
         "--plugin=protoc-gen-grpc=" + shutil.which("grpc_python_plugin"),
         "device_plugin.proto", "pod_resources.proto"],
        cwd=ROOT / "deploy/kubernetes/plugin/kubelet", check=True)
    sys.path.append(_generated)
    import device_plugin_pb2 as api
    import device_plugin_pb2_grpc as api_grpc
    import pod_resources_pb2 as pods_api
    import pod_resources_pb2_grpc as pods_grpc
    sys.path.remove(_generated)

DEFAULT = "rdmareg.io/default"


@dataclasses.dataclass
class Container:
    name: str
    slots: list
    resource: str
    init: bool
    grant: object

    @property
    def directory(self):
        return Path(self.grant.mounts[0].host_path)


@dataclasses.dataclass(eq=False)
class Pod:
    namespace: str
    name: str
    containers: dict = dataclasses.field(default_factory=dict)
    gpus: tuple = ()

    @property
    def directory(self):
        return self.containers["main"].directory


class Endpoint:
    """A registered plugin, and the devices that it last reported."""

    def __init__(self, path):
        self.channel = grpc.insecure_channel(f"unix:{path}",
                                             [("grpc.use_local_subchannel_pool", 1)])
        self.stub = api_grpc.DevicePluginStub(self.channel)
        # The real one calls back before it answers, so a plugin has to serve first.
        self.options = self.stub.GetDevicePluginOptions(api.Nothing(), timeout=DEADLINE)
        self.devices = None
        self.watch = self.stub.ListAndWatch(api.Nothing())
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self):
        with contextlib.suppress(grpc.RpcError):
            for inventory in self.watch:
                self.devices = list(inventory.devices)
        self.devices = None


class FakeKubelet:
    def __init__(self):
        self.root = public_folder()
        self.pods = []
        self.informed = True  # Whether it has heard of its pods since it started.
        self.listings = 0
        self.registrations = 0
        self.endpoints = {}
        self._servers = []
        self.start()

    def start(self):
        for name, add in [("device-plugins", api_grpc.add_RegistrationServicer_to_server),
                          ("pod-resources", pods_grpc.add_PodResourcesListerServicer_to_server)]:
            folder = self.root / name
            folder.mkdir(exist_ok=True)
            for socket in folder.iterdir():
                socket.unlink(missing_ok=True)
            server = grpc.server(ThreadPoolExecutor(4))
            add(self, server)
            server.add_insecure_port(f"unix:{folder}/kubelet.sock")
            server.start()
            self._servers.append(server)

    def stop(self):
        while self._servers:
            self._servers.pop().stop(None).wait()
        while self.endpoints:
            self.endpoints.popitem()[1].channel.close()

    def restart(self, informed=True):
        self.stop()
        self.informed = informed
        self.start()

    def Register(self, offer, context):
        assert offer.version == "v1beta1"
        replaced = self.endpoints.get(offer.resource_name)
        self.endpoints[offer.resource_name] = Endpoint(
            self.root / "device-plugins" / offer.endpoint)
        if replaced:
            replaced.channel.close()
        self.registrations += 1
        return api.Nothing()

    def List(self, query, context):
        listing = pods_api.PodList()
        for pod in list(self.pods) if self.informed else []:
            listed = listing.pods.add(name=pod.name, namespace=pod.namespace)
            listed.containers.add(name="gpu").devices.add(resource_name="nvidia.com/gpu",
                                                          ids=pod.gpus)
            for container in list(pod.containers.values()):
                if not container.init:
                    devices = listed.containers.add(name=container.name).devices
                    for slot in container.slots:  # The real one splits them by NUMA node.
                        devices.add(resource_name=container.resource, ids=[slot])
        self.listings += 1
        return listing

    def devices(self, resource=DEFAULT):
        endpoint = self.endpoints.get(resource)
        return endpoint and endpoint.devices or []

    def healthy(self, resource=DEFAULT):
        return {device.id for device in self.devices(resource) if device.health == "Healthy"}

    def wait_for_capacity(self, count, resource=DEFAULT):
        wait_until(lambda: len(self.healthy(resource)) == count,
                   lambda: f"{count} of {resource}, not {len(self.healthy(resource))}")

    def let_plugin_look(self, rounds=2):
        """Returns once the plugin has acted on a listing that is newer than this call."""
        enough = self.listings + rounds + 1
        wait_until(lambda: self.listings >= enough, "the plugin to list the pods")

    def prefer(self, size, available, required=(), resource=DEFAULT):
        choice = api.Choices.Choice(size=size, available=available, required=required)
        answer = self._stub(resource).GetPreferredAllocation(api.Choices(containers=[choice]),
                                                             timeout=DEADLINE)
        return list(answer.containers[0].ids)

    def allocate(self, pod, name="main", slots=None, resource=DEFAULT, init=False):
        """Admits one container. Without `slots`, it gets one of those that are free."""
        stub = self._stub(resource)
        if slots is None:
            taken = {slot for other in self.pods for container in other.containers.values()
                     for slot in container.slots if container.resource == resource}
            slots = self.prefer(1, self.healthy(resource) - taken, resource=resource)
        request = api.Selections(containers=[api.Selection(ids=slots)])
        (grant,) = stub.Allocate(request, timeout=DEADLINE).containers
        pod.containers[name] = Container(name, slots, resource, init, grant)
        return pod.containers[name]

    def prepare(self, container):
        """What precedes each start of a container."""
        stub = self._stub(container.resource)
        assert self.endpoints[container.resource].options.pre_start_required
        stub.PreStartContainer(api.Selection(ids=container.slots), timeout=DEADLINE)

    def add(self, namespace, name, gpus=()):
        self.pods.append(Pod(namespace, name, gpus=gpus))
        return self.pods[-1]

    def run(self, namespace, name, containers=("main",), gpus=(), **options):
        """Admits a pod and starts its containers."""
        pod = self.add(namespace, name, gpus)
        for container in [self.allocate(pod, each, **options) for each in containers]:
            self.prepare(container)
        return pod

    def delete(self, pod):
        self.pods.remove(pod)

    def _stub(self, resource):
        wait_until(lambda: self.devices(resource), f"{resource} to be offered")
        return self.endpoints[resource].stub
