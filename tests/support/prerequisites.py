"""What the tests need besides Python packages.

`python -m tests.support.prerequisites` unpacks the servers that are not installed into .servers/,
without root. It never fails: a test whose prerequisite is missing says so itself.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SERVERS = ROOT / ".servers"
KAFKA_JARS = SERVERS / "kafka"

_DEBIAN_PACKAGES = {
    "influxd": "influxdb",
    "victoria-metrics": "victoria-metrics",
    "prometheus-alertmanager": "prometheus-alertmanager",
    "prometheus": "prometheus",
    "promtool": "promtool",
    "tinyproxy": "tinyproxy-bin",
}


class Missing(Exception):
    pass


def program(name):
    folders = [os.environ.get("PATH", ""), "/usr/sbin", str(SERVERS / "debian/usr/bin")]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    what = {"cc": "a C compiler (cc)", "mvn": "Maven (mvn)", "chromium": "Chromium"}.get(name, name)
    package = f" (Debian's package {_DEBIAN_PACKAGES[name]})" if name in _DEBIAN_PACKAGES else ""
    raise Missing(f"{what}{package} is not installed")


@cache
def java():
    try:
        path = program("java")
    except Missing:
        raise Missing("Java 17 or later, for the Kafka broker, is not installed") from None
    said = subprocess.run([path, "-version"], capture_output=True, text=True).stderr
    version = re.search(r'version "(\d+)', said)
    if not version or int(version[1]) < 17:
        raise Missing("the Kafka broker needs Java 17 or later")
    return path


def kafka_jars():
    java()
    if not KAFKA_JARS.is_dir():
        program("mvn")
        raise Missing("the Kafka broker's jars have not been downloaded; `make test` does that")
    return KAFKA_JARS


def _run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise Missing(f"{command[0]} failed: {(done.stderr + done.stdout).strip()[-800:]}")


def _fetch_kafka():
    java()
    if KAFKA_JARS.is_dir():
        return
    print("downloading the Kafka broker")
    with tempfile.TemporaryDirectory(dir=SERVERS) as scratch:
        shutil.copy(Path(__file__).with_name("kafka-pom.xml"), Path(scratch, "pom.xml"))
        goal = ["dependency:copy-dependencies", "-DoutputDirectory=jars", "-DincludeScope=runtime"]
        _run(program("mvn"), "--quiet", "--batch-mode", *goal, cwd=scratch)
        Path(scratch, "jars").rename(KAFKA_JARS)


def older_amdsmi():
    """The folder that holds ROCm 6.4's wrapper. The installed one is 7.0's."""
    if not (folder := SERVERS / "amdsmi-6.4").is_dir():
        raise Missing("the amdsmi 6.4 wrapper has not been downloaded; `make test` does that")
    return folder


def _fetch_older_amdsmi():
    if not (folder := SERVERS / "amdsmi-6.4").is_dir():
        _run(sys.executable, "-m", "pip", "install", "--no-deps", "-t", folder, "amdsmi==6.4.4")


def kubernetes_program(name):
    if found := shutil.which(name, path=f"{SERVERS}/kubernetes/bin:{os.environ.get('PATH', '')}"):
        return found
    raise Missing(f"{name} is not installed; `make test-system` gets it if micromamba is")


def _fetch_kubernetes():
    if not (SERVERS / "kubernetes/bin/helm").exists():
        packages = ["kubernetes-server=1.34", "kubernetes-client=1.34", "etcd", "kubernetes-helm"]
        create = ["create", "--quiet", "--yes", "-p", SERVERS / "kubernetes", "-c", "conda-forge"]
        _run(program("micromamba"), *create, *packages)


def _fetch_debian(name):
    try:
        program(name)
        return
    except Missing as missing:
        if not shutil.which("apt-get"):
            raise
        print(f"{missing}; downloading it")
    # With package lists of its own, since the system's may be empty and only root can fill them.
    lists = SERVERS / "apt"
    apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={lists}", "-o", f"Dir::Cache={lists}.cache"]
    if not (lists / "updated").exists():
        (lists / "partial").mkdir(parents=True, exist_ok=True)
        # One unreachable source makes this fail, though the others have been read.
        subprocess.run([*apt, "update"], capture_output=True)
    with tempfile.TemporaryDirectory(dir=SERVERS) as scratch:
        _run(*apt, "download", _DEBIAN_PACKAGES[name], cwd=scratch)
        _run("dpkg-deb", "--extract", next(Path(scratch).glob("*.deb")), SERVERS / "debian")
    (lists / "updated").touch()


@cache
def alertmanager():
    """The program, and any folder that it must find as ./usr."""
    path = Path(program("prometheus-alertmanager"))
    if not path.is_relative_to(SERVERS):
        return path, None
    # Debian's build has the path of its templates compiled in, and only root could put them there.
    templates = b"/usr/share/prometheus/alertmanager"
    if not (moved := path.with_name("alertmanager-unpacked")).exists():
        moved.write_bytes(path.read_bytes().replace(templates, templates[1:] + b"/"))
        moved.chmod(0o755)
    return moved, SERVERS / "debian/usr"


def main():
    SERVERS.mkdir(exist_ok=True)
    steps = [(_fetch_debian, name) for name in _DEBIAN_PACKAGES]
    steps += [(_fetch_kubernetes,)] * ("system" in sys.argv)
    for step, *arguments in [*steps, (_fetch_kafka,), (_fetch_older_amdsmi,), (program, "cc")]:
        try:
            step(*arguments)
        except Missing as missing:
            print(f"{missing}: the tests that need it cannot run")


if __name__ == "__main__":
    main()
