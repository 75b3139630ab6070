import os
import signal
import struct
import subprocess

import pytest

from tests.ctl.diagnostics import gpu_address, gpus, report, run

ROOT_PORT, UPSTREAM, DOWNSTREAM = "0000:00:01.0", "0000:10:00.0", "0000:11:00.0"

without_nics = pytest.mark.skipif(os.path.exists("/dev/infiniband"), reason="this host has a NIC")
without_gpus = pytest.mark.skipif(os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd"),
                                  reason="this host has a GPU")


def examine(runtime_dir, *args, **options):
    """The findings, by id or by (id, subject)."""
    findings = {}
    for check in report(runtime_dir, "doctor", *args, **options)["checks"]:
        assert check["message"] and bool(check["remedy"]) == (check["status"] != "pass"), check
        findings[check["id"]] = findings[check["id"], check["subject"]] = check
    return findings


def says(check, status, text=""):
    return check["status"] == status and text in f"{check['message']} {check['remedy']}"


class FakeHost:
    """A tree like /sys and /proc, with a GPU behind a PCIe switch."""

    def __init__(self, root):
        self.root = root
        self.switch_port = f"sys/devices/pci0000:00/{ROOT_PORT}/{UPSTREAM}/{DOWNSTREAM}"
        self.gpu = f"{self.switch_port}/{gpu_address(0)}"
        self.write(f"{self.gpu}/class", "0x030200\n")
        self.write(f"{self.gpu}/vendor", "0x10de\n")
        (root / "sys/bus/pci/devices").mkdir(parents=True)
        (root / "sys/bus/pci/devices" / gpu_address(0)).symlink_to(root / self.gpu)
        self.set_acs(self.switch_port, 0)
        self.set_acs(f"{self.switch_port}/..", 0)
        self.set_acs(f"{self.switch_port}/../..", 0x1d)  # A root port's makes no difference.
        self.write("proc/sys/kernel/osrelease", "6.1.0-18-amd64\n")
        self.set_memlock("self", "unlimited")

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())

    def set_acs(self, bridge, control):
        config = bytearray(4096)
        struct.pack_into("<I", config, 0x100, 0x148 << 20 | 0x0001)
        struct.pack_into("<IHH", config, 0x148, 0x000d, 0x5f, control)
        self.write(f"{bridge}/config", bytes(config))

    def set_memlock(self, process, limit, capabilities=0):
        self.write(f"proc/{process}/limits", f"Max locked memory  {limit}  {limit}  bytes\n")
        self.write(f"proc/{process}/status", f"Name:\tx\nCapEff:\t{capabilities:016x}\n")

    def examine(self, env=None, runtime_dir="/no/daemon"):
        return examine(runtime_dir, "--root", self.root, env=env)


@pytest.fixture
def host(tmp_path):
    return FakeHost(tmp_path)


@without_nics
def test_a_host_without_a_nic_fails_with_the_remedy():
    findings = examine("/no/daemon")
    assert says(findings["nics"], "fail", "--device soft")
    assert says(findings["sockets"], "warn", "/no/daemon/client")
    assert {"cuda", "hip", "memlock", "peer_memory", "iommu", "acs"} <= findings.keys()

    done = run("/no/daemon", "doctor")
    assert (done.returncode, done.stderr) == (1, "rdmaregctl: 1 check failed\n")
    assert {line.split()[0] for line in done.stdout.splitlines()} <= {"pass", "warn", "fail"}
    assert done.stdout.split()[:2] == ["fail", "nics"]


@without_nics
def test_a_nic_that_only_sysfs_lists_is_named(host):
    host.write("sys/class/infiniband/mlx5_0/fw_ver", "1")
    assert says(host.examine()["nics", "mlx5_0"], "fail", "libibverbs")


@without_nics
@pytest.mark.parametrize("release, status", [
    ("5.4.0-150-generic", "warn"), ("5.12.0", "pass"), ("6.1-rc1", "pass"), ("junk", "warn")])
def test_the_kernel_must_be_recent(host, release, status):
    host.write("proc/sys/kernel/osrelease", release)
    assert says(host.examine()["dmabuf_kernel"], status, release)


def test_iommu_translation_is_a_warning(host):
    host.write(f"{host.gpu}/iommu_group/type", "identity\n")
    assert says(host.examine()["iommu"], "pass")
    host.write(f"{host.gpu}/iommu_group/type", "DMA-FQ\n")
    assert says(host.examine()["iommu"], "warn", gpu_address(0))


def test_acs_on_a_switch_is_a_warning(host):
    assert says(host.examine()["acs"], "pass")
    host.set_acs(host.switch_port, 0x1d)
    assert says(host.examine()["acs"], "warn", DOWNSTREAM)
    host.write(f"{host.switch_port}/config", bytes(64))
    assert says(host.examine()["acs"], "warn", "as root")
    host.write(f"{host.switch_port}/config", struct.pack("<I", 0x100 << 20 | 1) * 1024)  # A ring.
    assert says(host.examine()["acs"], "pass")


def test_memlock_is_the_daemons_where_there_is_one(host, daemon):
    assert says(host.examine()["memlock"], "pass")
    host.set_memlock("self", 8 << 20)
    assert says(host.examine()["memlock"], "warn", "8 MiB")
    host.set_memlock("self", 0, capabilities=1 << 14)
    assert says(host.examine()["memlock"], "pass")

    host.write(f"proc/{daemon.pid}/comm", "rdmaregd\n")
    host.set_memlock(daemon.pid, 0)
    assert says(host.examine(runtime_dir=daemon.runtime_dir)["memlock"], "fail", "LimitMEMLOCK")


@without_gpus
def test_a_gpu_without_its_runtime_is_noticed(host):
    findings = host.examine()
    assert says(findings["cuda"], "warn", "there is an NVIDIA GPU")
    assert says(findings["hip"], "warn", "none for host memory")


@without_gpus
@pytest.mark.parametrize("vendor, other", [("cuda", "hip"), ("hip", "cuda")])
def test_a_working_gpu_passes(host, vendor, other):
    host.write(f"{host.gpu}/vendor", "0x10de" if vendor == "cuda" else "0x1002")
    findings = host.examine(gpus(vendor, gpus=2))
    assert says(findings[vendor], "pass", "2 GPUs")
    assert says(findings[other], "pass", "not needed")
    assert says(findings["dmabuf_gpu", "gpu1"], "pass")
    assert says(findings["peer_memory"], "pass", "needs none")


def test_a_gpu_without_dmabuf_makes_peer_memory_matter(host):
    findings = host.examine(gpus(dmabuf=0))
    assert says(findings["dmabuf_gpu", "gpu0"], "warn", "open kernel modules")
    assert says(findings["peer_memory"], "warn", "nvidia_peermem")
    host.write("sys/module/nvidia_peermem/refcnt", "0")
    assert says(host.examine(gpus(dmabuf=0))["peer_memory"], "pass", "nvidia_peermem is loaded")


def test_a_small_bar1_window_is_a_warning(host):
    assert says(host.examine(gpus(bar1=256 << 20))["bar1", "gpu0"], "warn", "256 MiB for 1 GiB")
    assert says(host.examine(gpus(bar1=2 << 30))["bar1", "gpu0"], "pass")
    host.write(f"{host.gpu}/resource", "0x1000 0x1fff 0x200\n0x2000000000 0x2fffffffff 0x14220c\n")
    assert says(host.examine(gpus("hip"))["bar1", "gpu0"], "pass", "64 GiB")


def test_sockets_of_a_live_a_hung_and_a_dead_daemon(daemon):
    findings = examine(daemon.runtime_dir)
    assert says(findings["sockets", "client"], "pass", "1 device")
    assert says(findings["sockets", "admin"], "pass")

    daemon.process.send_signal(signal.SIGSTOP)
    assert says(examine(daemon.runtime_dir, "--timeout", "0.2")["sockets", "client"], "fail")
    daemon.kill()
    assert says(examine(daemon.runtime_dir)["sockets", "client"], "fail", "restart")


@pytest.mark.guest
@pytest.mark.stock
def test_a_real_nic_passes(daemon):
    assert report(daemon.runtime_dir, "doctor")["ok"]
    findings = examine(daemon.runtime_dir)
    assert says(findings["nics", "rxe0"], "pass", "provider rxe")
    assert says(findings["port_state", "rxe0/1"], "pass", "192.0.2.1")
    assert says(findings["pd_allocation", "rxe0"], "pass")
    stock = os.environ["RDMAREG_MACHINE"] == "stock"
    assert says(findings["dmabuf_provider", "rxe0"], "warn" if stock else "pass")


@pytest.mark.guest
def test_the_only_port_being_down_fails():
    subprocess.run("ip link set rdma0 down".split(), check=True)
    try:
        assert says(examine("/no/daemon")["port_state"], "fail", "rdma0 is up")
    finally:
        subprocess.run("ip link set rdma0 up".split(), check=True)


def test_the_configuration_is_checked_as_the_next_start_would_read_it(start_daemon):
    daemon = start_daemon("")
    findings = examine(daemon.runtime_dir)
    assert says(findings["config"], "pass") and says(findings["service", "daemon"], "pass")
    for text, words in [("defaults.limits.byte = 1", "cannot start"),
                        ("tenants.red.users = 'no-such-user'", "no-such-user")]:
        daemon.config_path.write_text(text)
        assert says(examine(daemon.runtime_dir)["config"], "fail", words)


def test_a_failed_reload_and_a_tenant_with_no_open_nic_fail(start_daemon):
    daemon = start_daemon("")
    daemon.ctl("drain", "device", "soft0")
    assert says(examine(daemon.runtime_dir)["sockets", "client"], "fail", "drains")
    daemon.config_path.write_text("junk")
    daemon.ctl("reload", check=False)
    daemon.config_path.write_text("")
    assert says(examine(daemon.runtime_dir)["config", "daemon"], "fail", "reload")


def test_a_narrow_slot_is_a_warning_and_an_idle_gpus_slow_link_is_not(host):
    for name, value in {"max_link_width": "16", "current_link_width": "16",
                        "max_link_speed": "32.0 GT/s PCIe",
                        "current_link_speed": "2.5 GT/s PCIe"}.items():
        host.write(f"{host.gpu}/{name}", value)
    assert says(host.examine()["pcie_link"], "pass", "x16 at 2.5 GT/s")
    host.write(f"{host.gpu}/current_link_width", "8")
    assert says(host.examine()["pcie_link"], "warn", "can do x16 at 32 GT/s")


def test_an_amd_gpu_needs_the_kernels_peer_to_peer_options(host):
    assert "p2p_dma" not in host.examine()
    host.write(f"{host.gpu}/vendor", "0x1002\n")
    host.write("boot/config-6.1.0-18-amd64",
               "CONFIG_PCI_P2PDMA=y\n# CONFIG_DMABUF_MOVE_NOTIFY is not set\n")
    assert says(host.examine()["p2p_dma"], "warn", "lacks CONFIG_DMABUF_MOVE_NOTIFY=y")
    host.write("boot/config-6.1.0-18-amd64", "CONFIG_PCI_P2PDMA=y\nCONFIG_DMABUF_MOVE_NOTIFY=y\n")
    assert says(host.examine()["p2p_dma"], "pass")
