"""The packages under test."""

import json
import subprocess
import tarfile
from pathlib import Path

from tests.support import OUT, ROOT

VERSION = (ROOT / "VERSION").read_text().strip()
CONSUMER = Path(__file__).with_name("consumer")
MAIN_JOB_DONE = f"{VERSION} moved by RDMA\n"
ENDINGS = {"deb": "_*.deb", "rpm": "-*.rpm", "tarball": "-linux-*.tar.gz", "wheel": "-*.whl",
           "image": "-*.oci.tar", "chart": ".tgz", "symbols": "-debug-*.tar.gz"}


def run(*command, **options):
    """Returns the standard output, and shows all output if the command fails."""
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL,
                          **options)
    assert done.returncode == 0, f"{command}:\n{done.stdout}{done.stderr}"
    return done.stdout


def package(kind, out=OUT):
    """The path of one of ENDINGS. Mark the test `packaged`."""
    found = list(out.glob(f"dist/rdmareg[-_]{VERSION}{ENDINGS[kind]}"))
    assert found, "run ./dev package first, as ./dev test does"
    return found[0]


def unpack(kind, folder, out=OUT):
    """Writes the package's files into `folder`, and returns the one that has `bin` in it."""
    path = package(kind, out)
    folder.mkdir(exist_ok=True)
    if kind == "deb":
        run("dpkg-deb", "-x", path, folder)
    elif kind == "rpm":
        run("sh", "-c", 'rpm2archive -n - <"$0" | tar -x', path, cwd=folder)
    elif kind == "image":
        with tarfile.open(path) as image:
            layer, = json.load(image.extractfile("manifest.json"))[0]["Layers"]
            subprocess.run(["tar", "-xz"], input=image.extractfile(layer).read(), cwd=folder,
                           check=True)
    else:
        run("tar", "-xf", path, cwd=folder)
        return folder / path.name.removesuffix(".tar.gz")
    return folder / "usr"


def inside(root):
    """The start of a command that runs in `root`, with this machine's devices and /tmp."""
    script = """for each in dev proc sys tmp; do
        mkdir -p "$0/$each"; mount --rbind "/$each" "$0/$each"; done
        exec /usr/sbin/chroot "$0" "$@" """
    return ["unshare", "--mount", "sh", "-ec", script, root]
