import pytest

from tests.compatibility import released


@pytest.fixture(scope="session")
def _machine_library(tmp_path_factory):
    return released.build_machine_library(tmp_path_factory.mktemp("machine"))


@pytest.fixture
def machine(_machine_library, tmp_path_factory, monkeypatch):
    return released.Machine(_machine_library, tmp_path_factory.mktemp("boot"), monkeypatch)


@pytest.fixture
def upgrade(start, tmp_path, monkeypatch):
    """Copies a fixture, and returns a function that starts today's agent on its pipeline file.

    The function takes the pipeline's variables as keywords.
    """
    (folder := tmp_path / "node").mkdir()
    (sysfs := tmp_path / "empty-sysfs").mkdir()
    monkeypatch.chdir(folder)
    # The GPUs of the machine that runs the tests are not those of the fixture.
    monkeypatch.setenv("GPUSTREAM_SYSFS", str(sysfs))

    def run(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return start(command=("run", folder / "pipeline.yaml"))

    def copy(name):
        released.copy_fixture(name, folder)
        return run

    return copy
