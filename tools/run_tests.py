"""./dev test: runs each kind of test on its machine, and adds up the cases."""

import argparse
import collections
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import other_hosts
import sanitizers

PYTEST = ["-m", "pytest", "-q"]
PYTEST_FOUND_NOTHING = 5
BAZEL_FOUND_NOTHING = 4
FRAMEWORKS = Path("tests/frameworks")  # These tests run under a Python of their own.
OLD_KERNEL_TESTS = {"tests/guest/test_old_kernel.py", "tests/jobs/test_cgroups.py"}
FUZZ_SECONDS = 30
# An emulated guest or a sanitized pytest keeps about one processor busy, so several run at once.
WIDTH = min(len(os.sched_getaffinity(0)), 4)
GUESTS: dict[str, list[str]] = {"guest": [], "stock": ["--stock"], "systemd": ["--systemd"]}


def outcome(case: ElementTree.Element) -> str:
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    if case.find("skipped") is not None or case.get("status") == "notrun":
        return "skipped"
    return "passed"


def summary(counts: collections.Counter[str]) -> str:
    skipped = f", {counts['skipped']} skipped" if counts["skipped"] else ""
    return f"{counts['passed']} passed, {counts['failed']} failed{skipped}"


def split(tests: list[str], count: int) -> list[list[str]]:
    """The tests' files, in at most `count` lists with about as many tests each."""
    sizes = collections.Counter(test.partition("::")[0] for test in tests)
    shares: list[list[str]] = [[] for _ in range(count)]
    for file, _ in sizes.most_common():
        min(shares, key=lambda share: sum(sizes[name] for name in share)).append(file)
    return [sorted(share) for share in shares if share]


class Run:
    def __init__(self, options: argparse.Namespace, results: Path) -> None:
        self.paths: list[str] = options.paths
        self.slow = options.all or any(not Path(path).is_dir() for path in self.paths)
        self.results = results
        self.steps: list[tuple[str, float, collections.Counter[str]]] = []

    def record(self, name: str, started: float, succeeded: bool, reports: list[Path]) -> None:
        counts = collections.Counter(
            outcome(case) for report in reports if report.exists()
            for case in ElementTree.parse(report).iter("testcase"))
        if not succeeded and not counts["failed"]:
            counts["failed"] = 1  # A build error or a crash, which no case reports.
        self.steps.append((name, time.monotonic() - started, counts))

    def prepare(self, name: str, *command: str) -> bool:
        started = time.monotonic()
        succeeded = subprocess.call(command) == 0
        self.record(name, started, succeeded, [])
        return succeeded

    def bazel(self, name: str, *flags: str) -> None:
        targets = [f"//{Path(path, '...')}" for path in self.paths or ["."]
                   if next(Path(path).rglob("BUILD.bazel"), None)]
        if not targets:
            return
        started = time.monotonic()
        events = self.results / f"{name}.json"
        status = subprocess.call(
            ["tools/bazel", "test", "--keep_going", f"--build_event_json_file={events}", *flags,
             *([] if self.slow else ["--test_tag_filters=-slow"]), *targets])
        reports = [
            Path(urllib.parse.unquote(output["uri"].removeprefix("file://")))
            for line in (events.read_text().splitlines() if events.exists() else [])
            for output in json.loads(line).get("testResult", {}).get("testActionOutput", [])
            if output["name"] == "test.xml"]
        self.record(name, started, status in (0, BAZEL_FOUND_NOTHING), reports)

    def selecting(self, mark: str, python: str | None = None) -> list[str]:
        # This leaves out the folder only where it is not named.
        return [python or sys.executable, *PYTEST, f"--ignore={FRAMEWORKS}", "-m",
                mark if self.slow else f"{mark} and not slow", "--continue-on-collection-errors"]

    def tests(self, mark: str, env: dict[str, str] | None = None,
              python: str | None = None) -> list[str]:
        listing = subprocess.run([*self.selecting(mark, python), "--collect-only", *self.paths],
                                 capture_output=True, text=True, env={**os.environ, **(env or {})})
        return re.findall(r"(?m)^tests/\S+\.py::.*", listing.stdout)

    def pytest(self, name: str, machine: str, paths: list[str],
               env: dict[str, str] | None = None, python: str | None = None) -> None:
        started = time.monotonic()
        report = self.results / f"{name}.xml"
        command = [*self.selecting(machine, python), f"--junitxml={report}", *paths]
        if machine in GUESTS:
            boot = ["./dev", "vm", "--no-build", *GUESTS[machine], "--share", str(self.results)]
            command = boot + command
        print(f"[{name}] starting", flush=True)
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
                              stderr=subprocess.STDOUT, text=True, errors="replace",
                              env={**os.environ, **(env or {})}) as process:
            for line in process.stdout or ():
                print(f"[{name}] {line}", end="", flush=True)
        self.record(name, started, process.returncode in (0, PYTEST_FOUND_NOTHING), [report])

    def frameworks(self, paths: list[str]) -> None:
        started = time.monotonic()
        made = subprocess.run([sys.executable, "-m", "tests.frameworks.environment"],
                              stdout=subprocess.PIPE, text=True)
        if made.returncode == 0:
            self.pytest("frameworks", "host", paths, python=made.stdout.strip())
        else:
            self.record("frameworks", started, False, [])

    def end_to_end(self) -> None:
        if self.tests("packaged"):
            self.prepare("package", "./dev", "package")
        if self.slow and self.tests("kubelet"):
            self.prepare("kubelet", sys.executable, "-m", "tests.deploy.kubernetes.programs")
        if self.slow and self.tests("released"):
            self.prepare("released", sys.executable, "-m", "tests.deploy.released")
        if self.slow and self.tests("slurm"):
            self.prepare("slurm", sys.executable, "-m", "tests.jobs.slurm")
        jobs = []
        for machine in GUESTS:
            # A guest is given only its own files, since collecting the rest is slow there.
            shares = split(self.tests(machine), WIDTH if machine == "guest" else 1)
            if shares and any("::" in path for path in self.paths):
                shares = [self.paths]
            for number, share in enumerate(shares, 1):
                jobs.append((f"{machine}-{number}" if len(shares) > 1 else machine, machine, share))
        stock = {file for _, machine, share in jobs if machine == "stock" for file in share}
        # The host collects everything, so it reports a file that cannot be imported.
        folder = FRAMEWORKS.resolve()
        inside = [path for path in self.paths if Path(path).resolve().is_relative_to(folder)]
        outside = [path for path in self.paths if path not in inside]
        if outside or not inside:
            jobs.insert(0, ("host", "host", outside))
        if any(Path(path).resolve() in folder.parents for path in self.paths or ["."]):
            inside = [str(FRAMEWORKS)]
        with ThreadPoolExecutor(WIDTH) as pool:
            running = [pool.submit(self.pytest, *job) for job in jobs]
            if old := sorted(OLD_KERNEL_TESTS & stock if self.slow else ()):
                running.append(pool.submit(self.pytest, "linux-6.1", "stock", old,
                                           {"RDMAREG_KERNEL": "6.1"}))
            if inside:
                running.append(pool.submit(self.frameworks, inside))
            for job in running:
                job.result()

    def plain(self) -> None:
        if self.prepare("build", "./dev", "build"):
            self.bazel("bazel")
            self.end_to_end()

    def sanitized(self, name: str) -> None:
        """The host's quick tests, with daemon and library both instrumented."""
        with sanitizers.environment(name) as preload:
            if self.prepare(f"{name}-build", "./dev", "build", f"--config={name}"):
                self.bazel(f"{name}-bazel", f"--config={name}",
                           f"--run_under=env LD_PRELOAD={preload['LD_PRELOAD']}")
                self.quick(name, "packaged or uninstrumented", preload)

    def quick(self, name: str, leaving_out: str, env: dict[str, str] | None = None,
              python: str | None = None) -> None:
        """The host's quick tests, against another build than out/."""
        mark = f"host and not (slow or {leaving_out})"
        shares = [self.paths] if self.paths else split(self.tests(mark, env, python), WIDTH)
        with ThreadPoolExecutor(WIDTH) as pool:
            # With no shares, one run of everything reports why nothing was collected.
            running = [pool.submit(self.pytest, f"{name}-host-{n}", mark, share, env, python)
                       for n, share in enumerate(shares or [[]], 1)]
            for job in running:
                job.result()

    def on_oldest(self) -> None:
        if not shutil.which("micromamba"):
            print("dev: skipping the oldest libraries, which need micromamba")
            self.steps.append(("oldest", 0, collections.Counter(skipped=1)))
        elif self.prepare("oldest-build", "./dev", "build"):
            with other_hosts.oldest(Path(os.environ.get("RDMAREG_OUT", "out"))):
                self.quick("oldest", "packaged")

    def on_arm64(self) -> None:
        if platform.machine() != "x86_64":
            print("dev: skipping the emulation of arm64, which needs an x86-64 host")
            self.steps.append(("arm64", 0, collections.Counter(skipped=1)))
        elif self.prepare("arm64-build", "./dev", "build", "--arch=arm64"):
            with other_hosts.arm64(Path(os.environ.get("RDMAREG_OUT", "out/arm64"))) as python:
                self.quick("arm64", "packaged or uninstrumented", python=python)


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev test")
    parser.add_argument("--all", action="store_true")
    variant = parser.add_mutually_exclusive_group()
    variant.add_argument("--config", choices=sanitizers.NAMES)
    variant.add_argument("--with", dest="also", choices=sanitizers.NAMES)
    variant.add_argument("--on", choices=other_hosts.NAMES)
    parser.add_argument("paths", nargs="*")
    options = parser.parse_intermixed_args()
    for path in options.paths:
        if not Path(path.partition("::")[0]).exists():
            parser.error(f"no {path} in the checkout")

    with tempfile.TemporaryDirectory(prefix="rdmareg-results-") as results:
        run = Run(options, Path(results))
        if options.config:
            run.sanitized(options.config)
        elif options.on:
            getattr(run, f"on_{options.on}")()
        else:
            run.plain()
            if options.all and not options.paths:
                for name in sanitizers.NAMES:
                    run.sanitized(name)
                run.on_oldest()
                run.on_arm64()
                run.prepare("fuzz", "./dev", "fuzz", str(FUZZ_SECONDS))
            elif options.also:
                run.sanitized(options.also)
    print()
    for name, seconds, counts in run.steps:
        print(f"  {name:12} {seconds:4.0f} s" + (f"  ({summary(counts)})" if counts else ""))
    total = sum((counts for _, _, counts in run.steps), collections.Counter[str]())
    print(summary(total))
    return 1 if total["failed"] or not total else 0


if __name__ == "__main__":
    sys.exit(main())
