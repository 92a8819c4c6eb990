"""Tests that a mistake in a credential is an error, and that no error quotes a secret."""

import json
from pathlib import Path

import pytest

from gpustream.config import loader
from gpustream.config.errors import BadPipeline

HOOK = {"type": "webhook", "url": "https://h"}
KAFKA = {"type": "kafka", "brokers": "k:9092", "topic": "t"}
INFLUX = {"type": "influxdb", "url": "https://i"}
# Each entry is under the key that its error names. `@` is where the credential goes.
PLACES = {
    "api.token": {"api": {"token": "@"}},
    "api.listen": {"api": {"listen": "@:50052"}},
    "api.tls": {"api": {"tls": "@"}},
    "api.tls.client_ca": {"api": {"tls": {"cert": "c.pem", "client_ca": "@"}}},
    "sources[0].token": {"sources": [{"type": "prometheus", "url": "http://p", "token": "@"}]},
    "sinks[0].token": {"sinks": [{"type": "prometheus", "token": "@"}]},
    "sinks[0].url": {"sinks": [HOOK | {"url": "https://h/hooks/@"}]},
    "sinks[0].proxy": {"sinks": [HOOK | {"proxy": "@"}]},
    "sinks[0].headers.Authorization": {"sinks": [HOOK | {"headers": {"Authorization": "Key @"}}]},
    "sinks[0].tls.ca": {"sinks": [HOOK | {"tls": {"ca": "@"}}]},
    "sinks[0].tls.cert": {"sinks": [HOOK | {"tls": {"cert": "@"}}]},
    "sinks[0].tls.key_password": {"sinks": [HOOK | {"tls": {"key_password": "@"}}]},
    "sinks[0].username": {"sinks": [INFLUX | {"database": "d", "username": "@"}]},
    "sinks[0].password": {"sinks": [INFLUX | {"database": "d", "username": "u", "password": "@"}]},
    "sinks[0].tls": {"sinks": [KAFKA | {"tls": "@"}]},
    "sinks[0].sasl.password": {"sinks": [KAFKA | {"sasl": {"username": "u", "password": "@"}}]},
    "sinks[0].kubeconfig": {"sinks": [{"type": "kubernetes", "kubeconfig": "@"}]},
}


def load(place, text):
    whole = {"sources": [{"type": "simulated"}], "sinks": [{"type": "stdout"}]} | PLACES[place]
    return loader.parse(json.dumps(whole).replace("@", text).encode(), Path("p.yaml"))


def error_of(place, text):
    with pytest.raises(BadPipeline) as caught:
        load(place, text)
    [problem] = caught.value.problems
    return problem.message


@pytest.mark.parametrize("place", PLACES)
def test_an_empty_variable_or_missing_braces_are_errors(place, monkeypatch):
    for value in ("", " \n"):
        monkeypatch.setenv("THE_KEY", value)
        assert error_of(place, "${THE_KEY}") == (
            f"{place}: the environment variable THE_KEY is empty; give it a value, "
            "or write ${THE_KEY:-} if this may be empty"
        )
    monkeypatch.delenv("THE_KEY")
    for text in ("$THE_KEY", "$(THE_KEY)", "${OTHER:-$THE_KEY}"):
        assert f"{place}: a variable needs braces, so write ${{THE_KEY}};" in error_of(place, text)


def test_an_empty_default_still_means_none(monkeypatch):
    monkeypatch.setenv("THE_KEY", "")
    pipeline = load("api.token", "${THE_KEY:-}")
    assert (pipeline.api.token, pipeline.warnings) == (None, [])


def test_a_token_with_no_value_gets_a_warning():
    [warning] = load("api.token", "").warnings
    assert "api.token: is empty, so none is used" in warning


@pytest.mark.parametrize("password", ["pa$$word", "$2y$10$abcDEF", "x7$QRS9", "$", "a$b"])
def test_a_password_may_have_a_dollar_sign(password):
    assert load("api.token", password).api.token.reveal() == password


def test_a_password_that_looks_like_a_variable_is_not_shown_and_can_be_given(monkeypatch):
    assert "ecret" not in error_of("api.token", "$ecret1")
    monkeypatch.setenv("THE_KEY", "$ecret1")
    assert load("api.token", "${THE_KEY}").api.token.reveal() == "$ecret1"


def test_a_variable_that_is_set_is_noticed_inside_a_word(monkeypatch):
    monkeypatch.setenv("the_key", "x")
    assert "write ${the_key}" in error_of("sinks[0].url", "bot$the_key/send")


@pytest.mark.parametrize(
    "sink",
    [
        "https://hooks.example.com/services/T0/B0/ZQSECRET",
        "hooks.example.com/services/T0/B0/ZQSECRET",
        "https://hooks.example.com?ZQSECRET",
        "{type: 'https://hooks.example.com/ZQSECRET'}",
        "{type: webhook, https://hooks.example.com/ZQSECRET}",
        "{type: webhook, url: 'htps://h/ZQSECRET'}",
        "{type: webhook, url: 'https://h', format: 'https://h/ZQSECRET'}",
        "{type: alertmanager, url: 'https://h/ZQSECRET?x=1'}",
        "{type: influxdb, url: 'https://ann:ZQ/SECRET@h', bucket: b}",
        "{type: webhook, url: 'https://h', headers: {X-Key:ZQSECRET}}",
        "{type: webhook, url: 'https://h', headers: {X-Key ZQSECRET: $ANY_NAME}}",
        "{type: webhook, url: 'https://h', headers: 'X-Key: ZQSECRET'}",
        "{type: webhook, url: 'https://h', token:ZQSECRET, token:ZQSECRET}",
        "{type: webhook, url: 'https://h', name: [x], timeout: Bearer ZQSECRET}",
    ],
)
def test_a_misplaced_secret_is_not_quoted(sink):
    with pytest.raises(BadPipeline) as caught:
        loader.parse(f"sources: [{{type: auto}}]\nsinks:\n  - {sink}".encode(), Path("p.yaml"))
    assert "p.yaml:3: " in str(caught.value)
    assert "ZQ" not in str(caught.value)
