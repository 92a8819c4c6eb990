"""gpustream as pip installs it, away from the checkout. These tests use the package index."""

import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support import prerequisites
from tests.support.agent import json_lines, write_pipeline
from tests.support.prerequisites import ROOT


def run(*command, check=True, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name in ("gpustream", "pipelines"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def install(folder, *packages):
    """Into a new environment that borrows this one's libraries, but not its gpustream."""
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    pip = sys.executable, "-m", "pip", "--python", folder / "venv/bin/python"
    run(*pip, "install", "--no-deps", *packages)
    [libraries] = folder.glob("venv/lib/*/site-packages")
    (libraries / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = run(folder / "venv/bin/python", "-c", "import gpustream as g; print(g)", cwd="/")
    assert str(libraries) in where.stdout
    return folder / "venv/bin/gpustream"


@pytest.fixture(scope="module")
def from_wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--outdir", folder, source)  # by way of the sdist
    return install(folder, *folder.glob("*.whl"), ROOT / "tests/plugin_package")


@pytest.fixture(scope="module")
def from_git(source, tmp_path_factory):
    git = prerequisites.program("git"), "-c", "user.name=test", "-c", "user.email=test@example.org"
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run(*git, *command, cwd=source)
    return install(tmp_path_factory.mktemp("git"), f"git+{source.as_uri()}")


def test_the_demo_runs_and_ends_by_itself(from_wheel, from_git):
    commands = [from_wheel, "demo"], [from_git, "run", ROOT / "pipelines/demo.yaml"]
    demos = [subprocess.Popen(c, stdout=subprocess.PIPE, text=True, cwd="/") for c in commands]
    for demo in demos:
        shown = demo.communicate(timeout=120)[0]
        assert demo.returncode == 0
        assert all("[simulated]" in line for line in shown.splitlines())
        for expected in ("energy_joules_rate=", "ALERT firing critical ecc", "ALERT resolved"):
            assert expected in shown


def test_the_wheel_holds_the_xid_table(from_wheel, tmp_path):
    source = {"type": "simulated", "duration": "1s", "faults": [{"xid": 48}]}
    pipeline = write_pipeline(tmp_path, sources=[source], sinks=[{"type": "stdout"}])
    assert "double-bit" in run(from_wheel, "run", pipeline, cwd="/").stdout


def test_components_from_another_package(from_wheel, tmp_path):
    rule = {"name": "warm", "field": "fahrenheit", "above": 100}
    pipeline = write_pipeline(
        tmp_path,
        sources=[{"type": "room", "celsius": [20, 40]}],
        transforms=[
            {"type": "fahrenheit", "field": "room_celsius"},
            {"type": "threshold", "rules": [rule]},
        ],
        sinks=[{"type": "tally", "path": "tally"}, {"type": "stdout", "records": "sample"}],
    )
    samples = json_lines(run(from_wheel, "run", pipeline, cwd="/").stdout)
    assert [sample["values"]["fahrenheit"] for sample in samples] == [68, 104]
    assert sorted((tmp_path / "tally").read_text().split()) == ["alert", "sample", "sample"]


def test_plugins_are_validated_like_the_rest(from_wheel, tmp_path):
    pipeline = write_pipeline(
        tmp_path,
        sources=[{"type": "room", "celsius": 20}],
        transforms=[{"type": "fahrenheit", "field": "room_celsuis"}],
        sinks=[{"type": "taly"}, {"type": "tally", "pth": "x"}, {"type": "broken"}],
    )
    done = run(from_wheel, "validate", pipeline, check=False)
    assert done.returncode == 2
    for said in ("mean 'room_celsius'", "mean 'tally'", "mean 'path'", "Absent did not load"):
        assert said in done.stderr
