"""Runs one command in the guest as if it ran here: same files, streams and exit status."""

import argparse
import contextlib
import fnmatch
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

GUEST_FAILED = 125
BOOT_ATTEMPTS = 3
STREAMS = ("stdin", "stdout", "stderr")
PASSED_VARIABLES = ("PATH", "HOME", "LANG", "LC_*", "TERM", "CI", "LD_LIBRARY_PATH", "PYTHON*",
                    "PYTEST_ADDOPTS", "RDMAREG_*", "*SAN_OPTIONS", "XDG_CACHE_HOME")
# An emulated guest on a busy host can be slow without being broken. Unless it trusts its TSC, each
# look at the clock is a system call and a trip to an emulated timer.
KERNEL_OPTIONS = ("console=ttyS0", "quiet", "panic=-1", "oops=panic", "mitigations=off",
                  "no_timer_check", "tsc=reliable", "systemd.default_timeout_start_sec=15min")
KVM = ["-accel", "kvm", "-cpu", "host"]
TCG = ["-accel", "tcg,thread=multi", "-cpu", "max"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev vm", add_help=False, allow_abbrev=False)
    kind = parser.add_mutually_exclusive_group()
    for name in ("stock", "systemd"):
        kind.add_argument(f"--{name}", dest="machine", action="store_const", const=name)
    parser.set_defaults(machine="guest")
    parser.add_argument("--memory", default="3G")
    parser.add_argument("--share", action="append", default=[], type=Path, metavar="DIR")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args(sys.argv[2:])
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("give a command to run")
    options.share = [folder.resolve() for folder in options.share]
    return options


def qemu(kit: Path, accelerator: list[str], memory: str) -> list[str]:
    cpus = min(max(len(os.sched_getaffinity(0)), 2), 8)
    return ["setpriv", "--pdeathsig", "KILL", "qemu-system-x86_64", *accelerator,
            "-nodefaults", "-display", "none", "-no-reboot", "-smp", str(cpus), "-m", memory,
            "-kernel", str(kit / "vmlinuz"),
            "-append", " ".join(KERNEL_OPTIONS)]


def boots_under_kvm(kit: Path) -> bool:
    with subprocess.Popen(["timeout", "20", *qemu(kit, KVM, "256M"), "-serial", "stdio"],
                          stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
                          stderr=subprocess.STDOUT) as probe:
        # With no initrd, a kernel that has started up in full stops at the first of these.
        endings = (line for line in probe.stdout or ()
                   if b"Unable to mount root fs" in line or b"KVM internal error" in line)
        ending = next(endings, b"KVM")
        probe.terminate()
    return b"KVM" not in ending


def accelerator(kit: Path) -> list[str]:
    """KVM if it boots our kernel: inside another virtual machine it may open and then hang."""
    if choice := os.environ.get("RDMAREG_ACCEL"):
        return KVM if choice == "kvm" else TCG
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return TCG
    host_boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    verdict = kit.parent / f"kvm-{host_boot}"
    if not verdict.exists():
        verdict.write_text("works" if boots_under_kvm(kit) else "fails")
    return KVM if verdict.read_text() == "works" else TCG


def export(tag: str, folder: Path, *options: str) -> list[str]:
    path = str(folder).replace(",", ",,")
    return ["-virtfs", ",".join([f"local,path={path},mount_tag={tag}",
                                 "security_model=none,multidevs=remap", *options])]


def write_job(job: Path, kit: Path, options: argparse.Namespace, end: str) -> None:
    for name in ("init.sh", "run.sh", "job.service"):
        shutil.copy(Path(__file__).with_name(name), job)
    settings = {"machine": options.machine, "checkout": os.getcwd(), "modules": kit / "modules"}
    (job / "settings").write_text(
        "".join(f"{name}={shlex.quote(str(value))}\n" for name, value in settings.items()))
    (job / "shares").write_text("".join(f"{folder}\n" for folder in options.share))
    (job / "end").write_text(end)

    variables = {name: value for name, value in os.environ.items()
                 if any(fnmatch.fnmatch(name, pattern) for pattern in PASSED_VARIABLES)}
    variables["PATH"] += ":/usr/sbin:/sbin"
    variables["RDMAREG_MACHINE"] = options.machine
    command = ["env", "-i", *(f"{name}={value}" for name, value in variables.items()),
               *options.command]
    (job / "command.sh").write_bytes(
        os.fsencode(f"cd {shlex.quote(os.getcwd())} && exec {shlex.join(command)}\n"))


def send_input(port: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(0, 1 << 16):
            port.sendall(data)
    with contextlib.suppress(OSError):
        port.shutdown(socket.SHUT_WR)


def relay_output(port: socket.socket, fd: int, mark: bytes) -> int | None:
    """Copies up to the mark, and returns the exit status after it; None if the guest died."""
    pending = b""
    with open(fd, "wb", closefd=False) as output, contextlib.suppress(ConnectionResetError):
        while data := port.recv(1 << 16):
            pending += data
            start = pending.find(mark)
            if start < 0:
                start = pending.rfind(mark[:1])
                if start < 0 or not mark.startswith(pending[start:]):
                    start = len(pending)
            output.write(pending[:start])
            output.flush()
            pending = pending[start:]
            if len(pending) >= len(mark) + 3:
                return int(pending[len(mark):][:3])
    return None


class BootFailed(Exception):
    """The guest died before the command began."""


def attempt(kit: Path, options: argparse.Namespace, job: Path) -> int | None:
    end = secrets.token_hex(16)
    write_job(job, kit, options, end)
    command = [*qemu(kit, accelerator(kit), options.memory), "-initrd", str(kit / "initrd"),
               "-serial", f"file:{job}/console", "-device", "virtio-serial-pci",
               *export("host", Path("/"), "readonly=on"), *export("job", job, "readonly=on")]
    for number, folder in enumerate(options.share):
        folder.mkdir(parents=True, exist_ok=True)
        command += export(f"share{number}", folder)
    ours, theirs = zip(*(socket.socketpair() for _ in STREAMS))
    for name, port in zip(STREAMS, theirs):
        command += ["-chardev", f"socket,id={name},fd={port.fileno()}",
                    "-device", f"virtserialport,chardev={name},name={name}"]

    with (job / "console").open("ab") as log, ThreadPoolExecutor() as pool:
        guest = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log,
                                 pass_fds=[port.fileno() for port in theirs])
        try:
            for port in theirs:
                port.close()
            if not ours[1].recv(1):
                raise BootFailed
            threading.Thread(target=send_input, args=[ours[0]], daemon=True).start()
            mark = b"\xff" + end.encode()
            errors = pool.submit(relay_output, ours[2], 2, mark)
            status = relay_output(ours[1], 1, mark)
            errors.result()
        finally:
            guest.kill()
            guest.wait()
    return status


def run(kit: Path, options: argparse.Namespace, job: Path) -> int:
    # Under load, QEMU's emulated processors now and then race the booting kernel as it patches its
    # own code, which ends in an int3 oops.
    for _ in range(BOOT_ATTEMPTS):
        with contextlib.suppress(BootFailed):
            status = attempt(kit, options, job)
            if status is not None:
                return status
            break
    console = (job / "console").read_text(errors="replace")[-8000:]
    print(f"dev: the guest stopped before the command ended:\n{console}", file=sys.stderr)
    return GUEST_FAILED


def main() -> int:
    options = parse_arguments()
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, lambda number, frame: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="rdmareg-guest-") as job:
        try:
            return run(Path(sys.argv[1]), options, Path(job))
        except BrokenPipeError:
            return 128 + signal.SIGPIPE


if __name__ == "__main__":
    sys.exit(main())
