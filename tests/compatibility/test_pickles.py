"""What the first release pickled still loads, and our pickles name only what is public."""

import ipaddress
import pickle
import pickletools

import rdmareg

from tests.compatibility.interfaces import snapshot


def values():
    """The snapshot is a pickle of these, as the first release wrote it."""
    remote = rdmareg.Remote.from_segments([(1 << 40, 100, 7)], "r")
    error = rdmareg.Error("quota", "none left")
    port = rdmareg.Port(1, True, 4096, "ethernet", "eth0", ["10.0.0.1"])
    device = rdmareg.Device("nic", "soft", "healthy", "", 9, None, False, True, False, [port])
    daemon = rdmareg.Description("0.1.0", "red", 5, [device], {}, {"a": rdmareg.Usage(1, 2)}, False)
    part = rdmareg.NamePart(8, "host", None)
    return [
        rdmareg.Address(ipaddress.IPv6Address("::1"), 17, 3),
        rdmareg.Completion(1, 2, "write", 8, error),
        rdmareg.EndpointInfo("connected", None, 1, 0, 4096, 16, 1 << 30, 2048, 256),
        rdmareg.Event("port_up", 0, "nic", 1, "up"),
        rdmareg.FdRange(3, 4, 5),
        rdmareg.Host("/run", daemon, None, True, False, False, False),
        rdmareg.Layout((2, 3), (12, 4), 4),
        rdmareg.Manifest("weights", 1, 2, b"m", (rdmareg.ManifestPart(remote, None),), remote),
        rdmareg.NameInfo("weights", 1, b"m", "r", (part,), ("nic",), (), 0, 1.0, 2.0, 3.0, True),
        rdmareg.Pages(None, remote, [0], [0], 8),
        rdmareg.Segment(1, 2, 3, 4),
        rdmareg.Statistics(1, 2, 3, 4, 5, 6),
        rdmareg.Verbs(1, 2),
        rdmareg.gpu.Info("cuda", 0, "H100", "GPU-0", "", 1, None, True, ""),
        rdmareg.gpu.Link("pcie", False),
        rdmareg.gpu.Runtime((12, 4), 1),
    ]


def test_the_first_releases_pickles_load():
    assert repr(pickle.loads(bytes.fromhex(snapshot("pickles").read_text()))) == repr(values())


def test_new_pickles_name_no_private_module():
    names = [name for _, name, _ in pickletools.genops(pickle.dumps(values(), 2))
             if isinstance(name, str) and name.startswith("rdmareg")]
    assert {name.split()[0] for name in names} == {"rdmareg", "rdmareg.gpu"}
