"""The Helm chart, as Helm, our own programs and a real API server see it."""

import contextlib
import json
import socket
import ssl
import subprocess
import urllib.error
import urllib.request

import pytest
import yaml

from tests.deploy.kubernetes.chart import CHART, helm, render
from tests.deploy.kubernetes.programs import program
from tests.deploy.packages import VERSION, run
from tests.support import DEADLINE, OUT, wait_until

MODES = pytest.mark.parametrize("mode", ["sidecar", "host"])
EVERYTHING = {
    "domain": "example.com",
    "classes": {
        "plain": {},
        "inference": {
            "scope": "namespace", "slotsPerNic": 8, "devices": ["soft0"], "maxNameTtl": "30m",
            "keepGpuNames": True, "limits": {"bytes": 2 << 40, "hostBytes": "16M", "names": 9},
            "peers": ["10.1.0.0/16"], "trafficClass": 106,
            "pkey": {"default": 0xffff, "allowed": ["0x8001"]}},
    },
    "daemon": {"config": '[host]\nadmit_unlisted = false  # "é"\n', "devices": ["soft"],
               "metrics": ":9747", "tenantLabel": "system_u:object_r:container_file_t:s0",
               "env": [{"name": "A", "value": "b"}], "seLinuxOptions": {"type": "spc_t"},
               "extraVolumeMounts": [{"name": "extra", "mountPath": "/extra"}]},
    "plugin": {"env": [{"name": "C", "value": "d"}],
               "extraVolumeMounts": [{"name": "extra", "mountPath": "/more"}]},
    "extraVolumes": [{"name": "extra", "emptyDir": {}}],
    "serviceAccount": {"create": True},
    "paths": {"runtime": "/var/run/rdma reg"},
    "imagePullSecrets": [{"name": "registry"}],
    "nodeSelector": {"example.com/rdma": "true"},
    "podLabels": {"team": "fabric"},
    "podAnnotations": {"example.com/note": "a: b"},
}


def containers(daemon_set):
    return {each["name"]: each for each in daemon_set["spec"]["template"]["spec"]["containers"]}


@MODES
def test_helm_lint_passes(mode):
    for values in ({}, EVERYTHING):
        done = helm("lint", "--strict", CHART, values={**values, "mode": mode})
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_chart_has_the_projects_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == VERSION


def test_an_upgrade_restarts_the_daemon_only_on_request():
    def strategy(**values):
        return render(**values)["DaemonSet"]["spec"]["updateStrategy"]["type"]

    assert strategy() == "OnDelete"
    assert strategy(updateStrategy="RollingUpdate") == strategy(mode="host") == "RollingUpdate"


def test_values_that_yaml_does_not_read_as_text():
    for tag in (20261231, "v1.2"):
        rendered = render(image={"tag": tag}, daemon={"metrics": False})["DaemonSet"]
        assert all(each["image"].endswith(f":{tag}") for each in containers(rendered).values())
        assert "--metrics" not in json.dumps(rendered)
    assert "IPv4" in helm("template", CHART, values={"daemon": {"metrics": "[::]:9747"}}).stderr


def test_host_mode_has_no_daemon_and_no_privileged_container():
    (plugin,) = containers(render(mode="host")["DaemonSet"]).values()
    assert plugin["command"] == ["/usr/bin/rdmareg-device-plugin"]
    assert "privileged" not in plugin["securityContext"]


@pytest.mark.parametrize("values, named", [
    ({"mode": "both"}, "mode"),
    ({"clases": {}}, "clases"),
    ({"classes": {"Big": {}}}, "Big"),
    ({"classes": {"a": {"scope": "node"}}}, "scope"),
    ({"classes": {"a": {"limits": {"byte": 1}}}}, "byte"),
    ({"classes": {"a": {"keepGpuNames": True}}}, "scope"),
    ({"classes": {"a": {"pkey": {"defaults": 1}}}}, "defaults"),
    ({"podMonitor": {"enabled": True}, "daemon": {"metrics": 9747}}, "Prometheus can reach"),
])
def test_bad_values_are_refused(values, named):
    done = helm("template", CHART, values=values)
    assert done.returncode != 0 and named in done.stderr


def test_our_programs_take_the_rendered_files(start_daemon, start_plugin, kubelet, enter):
    files = render(**EVERYTHING)["ConfigMap"]["data"]
    assert files["rdmareg.toml"] == EVERYTHING["daemon"]["config"]
    start_plugin(start_daemon(files["rdmareg.toml"]), files["classes.toml"])
    kubelet.wait_for_capacity(64, "example.com/plain")
    kubelet.wait_for_capacity(8, "example.com/inference")

    client = enter(kubelet.run("red", "worker", resource="example.com/inference"))
    assert client.describe().tenant == "k8s:inference/red"
    assert [client.quota()[name].limit for name in ("bytes", "host_bytes", "names")] == [
        2 << 40, 16 << 20, 9]

    import rdmareg

    endpoint = client.endpoint(traffic_class=106)
    for forbidden, words in [(lambda: client.endpoint(traffic_class=0), "one of 106"),
                             (lambda: client.endpoint(pkey=0x8002), "one of 32769"),
                             (lambda: endpoint.connect(client.endpoint().address), "10.1.0.0/16")]:
        with pytest.raises(rdmareg.Error, match=words):
            forbidden()


def test_a_clusters_own_additions_reach_the_pod():
    objects = render(**EVERYTHING, podMonitor={"enabled": True, "labels": {"release": "metrics"}})
    pod = objects["DaemonSet"]["spec"]["template"]
    daemon, plugin = containers(objects["DaemonSet"]).values()
    assert pod["spec"]["serviceAccountName"] == objects["ServiceAccount"]["metadata"]["name"]
    assert pod["spec"]["volumes"][-1:] == EVERYTHING["extraVolumes"]
    for container in (daemon, plugin):
        given = EVERYTHING[container["name"]]
        assert container["env"][-1:] == given["env"]
        assert container["volumeMounts"][-1:] == given["extraVolumeMounts"]
        assert container["securityContext"]["seLinuxOptions"] == {"type": "spc_t"}

    monitor = objects["PodMonitor"]
    assert monitor["metadata"]["labels"]["release"] == "metrics"
    assert monitor["spec"]["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert daemon["ports"] == [
        {"name": monitor["spec"]["podMetricsEndpoints"][0]["port"], "containerPort": 9747}]


@pytest.mark.parametrize("values, complaint", [
    (EVERYTHING, ""),
    ({"daemon": {"config": "defaults.limits.byte = 1"}}, "did you mean `bytes`?"),
    ({"classes": {"a": {"peers": "10.1.0.0/33"}}}, "expected a subnet"),
])
def test_the_check_before_an_upgrade_fails_for_a_bad_file(tmp_path, values, complaint):
    job = render(**values)["Job"]
    assert job["metadata"]["annotations"]["helm.sh/hook"] == "pre-upgrade"
    pod = job["spec"]["template"]
    for item in pod["spec"]["volumes"][0]["downwardAPI"]["items"]:
        key = item["fieldRef"]["fieldPath"].split("'")[1]
        (tmp_path / item["path"]).write_text(pod["metadata"]["annotations"][key])
    runs = [subprocess.run([OUT / each["command"][0].removeprefix("/usr/"),
                            each["args"][0].replace("/check/", f"{tmp_path}/")],
                           capture_output=True, text=True, timeout=DEADLINE)
            for each in containers(job).values()]
    failures = [done.stderr for done in runs if done.returncode != 0]
    assert [complaint in each for each in failures] == ([True] if complaint else []), failures


def test_our_programs_know_the_rendered_flags():
    for container in containers(render(**EVERYTHING)["DaemonSet"]).values():
        usage = run(OUT / container["command"][0].removeprefix("/usr/"), "--help")
        for argument in container["args"]:
            assert argument.partition("=")[0] + " " in usage


class ApiServer:
    """kube-apiserver and etcd on the loopback address."""

    def __init__(self, folder, stack):
        def start(name, *args):
            with (folder / f"{name}.log").open("w") as log:
                process = subprocess.Popen([program(name), *args], stdout=log, stderr=log,
                                           cwd=folder, env={})
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._url = f"https://127.0.0.1:{port}"
        self._certificate = folder / "apiserver.crt"
        (folder / "tokens").write_text("secret,admin,1,system:masters\n")
        run("openssl", "genrsa", "-out", folder / "key", "2048")

        # etcd wants a socket's name to look like a host and port.
        start("etcd", "--data-dir=etcd", "--listen-peer-urls=unix://peers:0",
              "--listen-client-urls=unix://clients:0", "--advertise-client-urls=unix://clients:0")
        server = start(
            "kube-apiserver", "--etcd-servers=unix://clients:0", "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1", f"--secure-port={port}", "--cert-dir=.",
            "--endpoint-reconciler-type=none", "--token-auth-file=tokens", "--allow-privileged",
            "--service-account-issuer=tests", "--service-account-key-file=key",
            "--service-account-signing-key-file=key", "--service-cluster-ip-range=192.0.2.0/24")

        def ready():
            assert server.poll() is None, (folder / "kube-apiserver.log").read_text()[-4000:]
            with contextlib.suppress(OSError):
                return self.call("/api/v1/namespaces/kube-system")[0] == 200

        wait_until(ready, "the API server", timeout=3 * DEADLINE)
        self.kubeconfig = folder / "kubeconfig"
        self.kubeconfig.write_text(json.dumps({
            "apiVersion": "v1", "kind": "Config", "current-context": "c",
            "clusters": [{"name": "c", "cluster": {
                "server": self._url, "certificate-authority": str(self._certificate)}}],
            "users": [{"name": "c", "user": {"token": "secret"}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
        }))

    def call(self, path, body=None):
        """Returns the status and the answer."""
        request = urllib.request.Request(
            self._url + path, body and json.dumps(body).encode(),
            {"Authorization": "Bearer secret", "Content-Type": "application/json"})
        trust = ssl.create_default_context(cafile=self._certificate)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}),
                                             urllib.request.HTTPSHandler(context=trust))
        try:
            response = opener.open(request, timeout=DEADLINE)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.load(response)


@pytest.fixture(scope="module")
def api_server(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield ApiServer(tmp_path_factory.mktemp("api"), stack)


DAEMON_SETS = "/apis/apps/v1/namespaces/kube-system/daemonsets"


@MODES
def test_an_api_server_accepts_every_field(api_server, mode):
    strictly = DAEMON_SETS + "?dryRun=All&fieldValidation=Strict"
    daemon_set = render(**EVERYTHING, mode=mode)["DaemonSet"]
    daemon_set["metadata"]["name"] = "dry-run"
    status, answer = api_server.call(strictly, daemon_set)
    assert status == 201, answer

    containers(daemon_set)["plugin"]["securityContext"]["readOnlyRoot"] = True
    status, answer = api_server.call(strictly, daemon_set)
    assert status == 400 and "readOnlyRoot" in answer["message"]


def test_an_api_server_accepts_the_check(api_server):
    status, answer = api_server.call(
        "/apis/batch/v1/namespaces/kube-system/jobs?dryRun=All&fieldValidation=Strict",
        render(**EVERYTHING)["Job"])
    assert status == 201, answer


def test_helm_installs_and_upgrades_it(api_server):
    for values, expected in [({}, ["daemon", "plugin"]), (EVERYTHING, ["daemon", "plugin"]),
                             ({"mode": "host"}, ["plugin"])]:
        done = helm("upgrade", "--install", "rdmareg", CHART, "--namespace=kube-system",
                    "--set=checkConfig=false",  # There is no node to run it.
                    values=values, kubeconfig=api_server.kubeconfig)
        assert done.returncode == 0, done.stderr
        assert ("hostBytes is 16M, which" in done.stdout) == (values is EVERYTHING)
        assert list(containers(api_server.call(DAEMON_SETS + "/rdmareg")[1])) == expected
    assert "rdmareg.io/default: 1" in done.stdout
