import pytest

from tests.support.fleet import Fleet


@pytest.fixture
def fleet(kafka, tmp_path):
    with Fleet(kafka, tmp_path) as fleet:
        yield fleet
