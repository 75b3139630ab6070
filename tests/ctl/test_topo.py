import os
import subprocess

import pytest

from tests.ctl.diagnostics import gpu_address, gpus, report, run
from tests.support import DEADLINE, OUT

# Out of step with the GPUs, so that no order but the right one passes.
NIC_OF_GPU = [5, 2, 7, 0, 3, 6, 1, 4]


def nic_address(number):
    return f"0000:{0xa0 + number:02x}:00.0"


def describe_host(path):
    """hwloc's XML for two NUMA nodes with four PCIe switches each, of one GPU and one NIC."""
    def card(address, kind):
        return f'<object type="PCIDev" pci_busid="{address}" pci_type="{kind} [0000:0000] a1"/>'

    def bridge(*below, kind="1-1"):
        return (f'<object type="Bridge" bridge_type="{kind}" depth="1" bridge_pci="0000:[01-ff]">'
                f'{"".join(below)}</object>')

    def sets(mask):
        return " ".join(f'{name}="{mask:#x}"'
                        for name in ("cpuset", "complete_cpuset", "nodeset", "complete_nodeset"))

    def package(node):
        switches = [bridge(bridge(card(gpu_address(gpu), "0302 [10de:2330]")),
                           bridge(card(nic_address(NIC_OF_GPU[gpu]), "0207 [15b3:1021]")))
                    for gpu in range(4 * node, 4 * node + 4)]
        own = f'os_index="{node}" {sets(1 << node)}'
        return (f'<object type="Package" {own}><object type="NUMANode" {own}/>'
                f'<object type="PU" {own}/>{bridge(*map(bridge, switches), kind="0-1")}</object>')

    path.write_text('<?xml version="1.0" encoding="UTF-8"?>\n<topology version="2.0">'
                    f'<object type="Machine" {sets(3)}>{package(0)}{package(1)}</object>'
                    '</topology>')
    return {"HWLOC_XMLFILE": str(path)}


@pytest.fixture
def eight(start_daemon, tmp_path):
    env = describe_host(tmp_path / "host.xml")
    return start_daemon(devices=[f"soft:pci={nic_address(i)}" for i in range(8)], env=env), env


@pytest.mark.parametrize("vendor, link", [("cuda", "nvswitch"), ("hip", "xgmi")])
def test_eight_gpus_and_eight_nics(eight, vendor, link):
    daemon, env = eight
    survey = report(daemon.runtime_dir, "topo", env={**env, **gpus(vendor, gpus=8, link=link)})

    assert [gpu["nearest_nic"] for gpu in survey["gpus"]] == [f"soft{n}" for n in NIC_OF_GPU]
    assert [gpu["numa_node"] for gpu in survey["gpus"]] == [0] * 4 + [1] * 4
    assert [survey["nics"][n]["numa_node"] for n in NIC_OF_GPU] == [0] * 4 + [1] * 4
    second = survey["gpus"][1]
    assert [second["distances"][f"soft{n}"] for n in NIC_OF_GPU] == (
        ["host_bridge", "switch", "host_bridge", "host_bridge"] + ["system"] * 4)
    assert second["peers"][7] == {"gpu": 7, "link": link, "peer_access": True}


def test_the_tables_mark_the_choice_and_peer_access(eight):
    daemon, env = eight
    text = run(daemon.runtime_dir, "topo", env={**env, **gpus(gpus=2, link="nvlink")}).stdout
    _, to_nic, to_gpu = (line.split() for line in text.splitlines() if line.startswith("gpu1"))
    assert to_nic[1 + NIC_OF_GPU[1]] == "switch*"
    assert to_gpu == ["gpu1", "nvlink+", "-"]


def test_the_daemon_makes_the_same_choice(eight):
    import rdmareg

    with rdmareg.connect(str(eight[0].client_dir)) as client:
        first = [client.describe(near=gpu_address(gpu)).devices[0].name for gpu in range(8)]
    assert first == [f"soft{n}" for n in NIC_OF_GPU]


@pytest.mark.guest
def test_without_a_daemon_it_shows_the_hosts_nics():
    done = run("/no/daemon", "topo")
    assert done.returncode == 0
    assert "rxe0" in done.stdout and "no usable GPU" in done.stdout


def default_nics(daemon):
    """For host memory, and for each GPU."""
    import rdmareg

    with rdmareg.connect(daemon.client_dir) as client:
        return [client.describe(near=near).devices[0].name
                for near in ["", *map(gpu_address, range(8))]]


def test_topo_shows_the_daemons_view_and_not_its_own(eight):
    survey = report(eight[0].runtime_dir, "topo", env=gpus(gpus=8))
    assert [gpu["nearest_nic"] for gpu in survey["gpus"]] == [f"soft{n}" for n in NIC_OF_GPU]
    assert survey["gpus"][0]["distances"][f"soft{NIC_OF_GPU[0]}"] == "switch"


def test_a_slow_nic_wins_neither_by_its_name_nor_by_its_place(start_daemon, tmp_path):
    devices = [f"soft:pci={nic_address(5)},speed_mbps=25000", f"soft:pci={nic_address(2)}"]
    daemon = start_daemon(devices=devices, env=describe_host(tmp_path / "host.xml"))
    assert set(default_nics(daemon)) == {"soft1"}


def test_the_operator_can_override_the_choice(start_daemon, tmp_path):
    daemon = start_daemon('[daemon.default_devices]\nhost = "soft3"\n"1A:00.0" = "soft6"',
                          [f"soft:pci={nic_address(i)}" for i in range(8)],
                          env=describe_host(tmp_path / "host.xml"))
    assert default_nics(daemon) == [f"soft{n}" for n in [3, 6, *NIC_OF_GPU[1:]]]


def test_an_override_that_names_no_nic_is_a_warning(start_daemon):
    assert "the device sfot1" in start_daemon('daemon.default_devices.host = "sfot1"').log()


@pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="it needs CPUs 0 and 1")
def test_a_process_on_one_node_gets_a_nic_there(eight, spawn):
    for cpus, nic in ({0}, "soft0"), ({1}, "soft1"), ({0, 1}, "soft0"):
        assert spawn(eight[0]).run("""
            import os
            os.sched_setaffinity(0, cpus)
            client = rdmareg.connect()
            [*client.allocate(1).regions, client.endpoint().device]""", cpus=cpus) == [nic] * 2


def test_a_gpu_prefers_another_node_of_its_socket_to_the_other_socket(start_daemon, tmp_path):
    def sets(mask):
        return " ".join(f'{name}="{mask:#x}"'
                        for name in ("cpuset", "complete_cpuset", "nodeset", "complete_nodeset"))

    def node(number, address):
        own = f'os_index="{number}" {sets(1 << number)}'
        return (f'<object type="Group" {own}><object type="NUMANode" {own}/>'
                f'<object type="PU" {own}/><object type="Bridge" bridge_type="0-1" depth="0" '
                f'bridge_pci="0000:[01-ff]"><object type="PCIDev" pci_busid="{address}" '
                'pci_type="0207 [15b3:1021] [0000:0000] a1"/></object></object>')

    (tmp_path / "host.xml").write_text(
        '<?xml version="1.0" encoding="UTF-8"?>\n<topology version="2.0">'
        f'<object type="Machine" {sets(7)}>'
        f'<object type="Package" {sets(1)}>{node(0, nic_address(0))}</object>'
        f'<object type="Package" {sets(6)}>{node(1, nic_address(1))}{node(2, gpu_address(0))}'
        '</object></object></topology>')
    daemon = start_daemon(devices=[f"soft:pci={nic_address(i)}" for i in range(2)],
                          env={"HWLOC_XMLFILE": str(tmp_path / "host.xml")})
    gpu, = report(daemon.runtime_dir, "topo", env=gpus(gpus=1))["gpus"]
    assert gpu["distances"] == {"soft0": "system", "soft1": "package"}
    assert gpu["nearest_nic"] == "soft1"


@pytest.mark.parametrize("contents", [None, "<system/>"])
def test_a_useless_description_of_the_host_is_refused(tmp_path, contents):
    if contents:
        (tmp_path / "host.xml").write_text(contents)
    done = subprocess.run(
        [OUT / "bin/rdmaregd", "--runtime-dir", tmp_path / "run", "--device", "soft"],
        env={**os.environ, "HWLOC_XMLFILE": str(tmp_path / "host.xml")}, capture_output=True,
        text=True, timeout=DEADLINE)
    assert done.returncode != 0 and "HWLOC_XMLFILE names" in done.stderr
