"""Provides the fixtures that several system tests share."""

import pytest

from tests.system.kubernetes import ApiServer, Etcd


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with (
        Etcd(tmp_path_factory.mktemp("etcd")) as etcd,
        ApiServer(tmp_path_factory.mktemp("api"), etcd) as api,
    ):
        yield api
