"""A Kubernetes node in the guest: a real kubelet, containerd and runc, with static pods."""

import contextlib
import hashlib
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
from multiprocessing.connection import Connection
from pathlib import Path

import grpc

from tests.deploy.kubernetes.chart import render
from tests.deploy.kubernetes.programs import program
from tests.deploy.packages import package, run
from tests.support import DEADLINE, Process, public_folder, public_out, wait_until
from tests.support.process import PROGRAM

# Go programs start slowly under emulation, and the kubelet backs off between attempts.
PATIENCE = 5 * DEADLINE
BASE_IMAGE = "localhost/base:1"
CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
CONTAINERD_CONFIG = f"""
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{BASE_IMAGE}"
disable_apparmor = true
"""
KUBELET_CONFIG = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": f"unix://{CONTAINERD_SOCKET}", "cgroupDriver": "cgroupfs",
    "enableServer": False, "healthzPort": 0, "resolvConf": "", "makeIPTablesUtilChains": False,
    "authentication": {"webhook": {"enabled": False}}, "authorization": {"mode": "AlwaysAllow"},
    "localStorageCapacityIsolation": False, "evictionHard": {"memory.available": "1Mi"},
    "cpuCFSQuota": False, "runtimeRequestTimeout": "10m",
}


def _tar(files, links=()):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), 0o755
            archive.addfile(entry, io.BytesIO(data))
        for name in links:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, f"usr/{name}"
            archive.addfile(entry)
    return buffer.getvalue()


def _base_image():
    """It sleeps, as a pod's sandbox must, and runs the node's programs once /usr is mounted."""
    layer = _tar({"sleep": Path(shutil.which("busybox")).read_bytes()}, ["bin", "lib", "lib64"])
    config = {"architecture": run("dpkg", "--print-architecture").strip(), "os": "linux",
              "config": {"Entrypoint": ["/sleep", "1000000"]},
              "rootfs": {"type": "layers",
                         "diff_ids": ["sha256:" + hashlib.sha256(layer).hexdigest()]}}
    manifest = [{"Config": "config.json", "RepoTags": [BASE_IMAGE], "Layers": ["layer.tar"]}]
    return _tar({"layer.tar": layer, "config.json": json.dumps(config).encode(),
                 "manifest.json": json.dumps(manifest).encode()})


class Workload(Process):
    """A Process in a pod. It has called us on `connection`."""

    def __init__(self, name, connection):
        self.pid = f"of pod {name}"
        self._socket = connection
        self._channel = Connection(os.dup(connection.fileno()))


class Node:
    def __init__(self):
        self._folder = public_folder()
        self._manifests = self._folder / "manifests"
        self._manifests.mkdir()
        self._processes = {}
        self._bin = program("containerd").parent
        self._path = f"{self._bin}:{program('runc').parent}:{os.environ['PATH']}"
        program("kubelet")

    def start(self):
        # The guest's root is an overlay, which cannot hold another.
        for folder in ("/var/lib/containerd", "/var/lib/kubelet"):
            os.makedirs(folder, exist_ok=True)
            run("mount", "-t", "tmpfs", "tmpfs", folder)
        (self._folder / "containerd.toml").write_text(CONTAINERD_CONFIG)
        self._start("containerd", "--config", self._folder / "containerd.toml")
        self.wait_until(lambda: os.path.exists(CONTAINERD_SOCKET), "containerd")
        (self._folder / "base.tar").write_bytes(_base_image())
        for image in (self._folder / "base.tar", package("image")):
            self._ctr("images", "import", image)
        (self._folder / "kubelet.json").write_text(
            json.dumps({**KUBELET_CONFIG, "staticPodPath": str(self._manifests)}))
        self._start_kubelet()

    def stop(self):
        self._stop("kubelet")
        for task in self._ctr("tasks", "list", "--quiet").split():
            with contextlib.suppress(AssertionError):  # It may have ended with its sandbox.
                self._ctr("tasks", "delete", "--force", task)
        self._stop("containerd")

    def restart_kubelet(self):
        self._stop("kubelet")
        self._start_kubelet()

    def kill_container(self, name):
        """The kubelet starts it again."""
        label = f'labels."io.kubernetes.container.name"=={name}'
        running = self._ctr("tasks", "list", "--quiet").split()
        (task,) = set(self._ctr("containers", "list", "--quiet", label).split()) & set(running)
        self._ctr("tasks", "kill", "--signal=SIGKILL", task)

    def install(self, **values):
        """Runs the chart's pod. A static pod can have no ConfigMap, so a folder stands in."""
        objects = render(**values)
        config = public_folder()
        for name, text in objects["ConfigMap"]["data"].items():
            (config / name).write_text(text)
        spec = objects["DaemonSet"]["spec"]["template"]["spec"]
        spec["volumes"] = [
            {"name": volume["name"], "hostPath": {"path": str(config)}} if "configMap" in volume
            else volume for volume in spec["volumes"]]
        self._create("kube-system", "rdmareg", spec)

    def run(self, namespace, name, resource, init=False, meanwhile=lambda: None):
        """Starts a pod with no privilege that requests the resource, and returns its Workload."""
        folder = public_folder()
        (folder / "main.py").write_text(
            "import socket, sys\n"
            "caller = socket.socket(socket.AF_UNIX)\n"
            "caller.connect('/test/socket')\n"
            "sys.argv.append(str(caller.detach()))\n" + PROGRAM)
        mounts = {"usr": "/usr", "out": public_out(), "test": folder}
        container = {
            "image": BASE_IMAGE, "imagePullPolicy": "Never",
            "resources": {"limits": {resource: 1}},
            "env": [{"name": "PYTHONPATH", "value": "/out/python"}],
            "securityContext": {
                "runAsUser": 1000, "runAsGroup": 1000, "runAsNonRoot": True,
                "allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]},
                "seccompProfile": {"type": "RuntimeDefault"}},
            "volumeMounts": [{"name": each, "mountPath": f"/{each}", "readOnly": True}
                             for each in mounts],
        }
        with socket.create_server(str(folder / "socket"), family=socket.AF_UNIX) as listener:
            (folder / "socket").chmod(0o666)
            first = {**container, "name": "init", "command": [
                sys.executable, "-c", "import rdmareg; rdmareg.connect().allocate(1)"]}
            self._create(namespace, name, {
                "initContainers": [first] if init else [],
                "containers": [
                    {**container, "name": "main", "command": [sys.executable, "/test/main.py"]}],
                "volumes": [{"name": each, "hostPath": {"path": str(path)}}
                            for each, path in mounts.items()],
                "terminationGracePeriodSeconds": 1,
            })
            meanwhile()
            listener.settimeout(PATIENCE)
            return Workload(name, listener.accept()[0])

    def delete(self, name):
        (self._manifests / f"{name}.json").unlink()

    def capacity(self):
        """How many healthy slots on rxe0 the kubelet knows of."""
        return self._count_slots("GetAllocatableResources")

    def wait_for_admitted(self, count):
        """Waits until the pods that the kubelet has admitted hold this many slots."""
        self.wait_until(lambda: self._count_slots("List") == count, f"{count} slots in use")

    def wait_for_capacity(self, count):
        self.wait_until(lambda: self.capacity() == count, f"a capacity of {count}")

    def wait_until(self, condition, what):
        def check():
            for name, process in self._processes.items():
                assert process.poll() is None, f"{name} has ended"
            return condition()

        return wait_until(check, what, timeout=PATIENCE)

    def logs(self):
        paths = [*self._folder.glob("*.log"), *Path("/var/log/pods").glob("*/*/*.log")]
        return "\n".join(f"--- {path}\n{path.read_text()[-6000:]}" for path in paths)

    def _count_slots(self, method):
        with grpc.insecure_channel("unix:/var/lib/kubelet/pod-resources/kubelet.sock") as channel:
            ask = channel.unary_unary(f"/v1.PodResourcesLister/{method}")
            with contextlib.suppress(grpc.RpcError):
                return ask(b"", timeout=DEADLINE).count(b"rxe0-")
        return None

    def _create(self, namespace, name, spec):
        pod = {"apiVersion": "v1", "kind": "Pod",
               "metadata": {"namespace": namespace, "name": name},
               "spec": {**spec, "hostNetwork": True}}  # The node has no network plugin.
        draft = self._folder / "draft"
        draft.write_text(json.dumps(pod))
        draft.rename(self._manifests / f"{name}.json")

    def _start_kubelet(self):
        self._start("kubelet", "--config", self._folder / "kubelet.json", "--node-ip=192.0.2.1")

    def _start(self, name, *args):
        with (self._folder / f"{name}.log").open("ab") as log:
            self._processes[name] = subprocess.Popen(
                [program(name), *args], stdout=log, stderr=log, env={"PATH": self._path})

    def _stop(self, name):
        if process := self._processes.pop(name, None):
            process.kill()
            process.wait()

    def _ctr(self, *args):
        return run(self._bin / "ctr", "--namespace=k8s.io", *args)
