"""The `webhook` sink's messages, against stand-ins for the chat services."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustream.config import loader
from gpustream.config.errors import BadPipeline
from gpustream.records import Record
from gpustream.sinks.webhook import discord, slack, teams
from tests.standins import chat
from tests.support.records import alert

DISCORD = "discord.com/api/webhooks/123456/made-up-token"
QUERY = "triggers/manual/paths/invoke?api-version=1&sp=%2Ftriggers%2Fmanual%2Frun&sig=made-up"
LOGIC_APP = f"prod-00.westus.logic.azure.com:443/workflows/0a1b/{QUERY}"
WORKFLOW = (
    f"x.00.environment.api.powerplatform.com/powerautomate/automations/direct/workflows/0a/{QUERY}"
)
MARKUP = (
    "@everyone <@123> <!here> ``` **b** [a](http://b) <at>ann</at> {{DATE(2020-01-01T00:00:00Z)}}"
)


def sink_for(address, form, **options):
    sink = {"type": "webhook", "url": f"http://{address}", "format": form} | options
    text = json.dumps({"sources": [{"type": "simulated"}], "sinks": [sink]})
    return loader.parse(text.encode(), Path("p.yaml")).sinks[0].sink


@pytest.mark.parametrize(
    ("address", "form", "service", "status"),
    [
        (DISCORD, None, chat.discord, 200),
        (f"{DISCORD}?thread_id=7", "discord", chat.discord, 200),
        (f"{DISCORD}/slack", "slack", chat.discord, 200),
        (f"{DISCORD}/slack", None, chat.discord, 200),
        (WORKFLOW, "teams", chat.teams, 202),
    ],
)
async def test_an_alert_is_shown_and_its_text_stays_text(address, form, service, status, receiver):
    # The receiver is the proxy, so it gets the post, and the service's name is never looked up.
    sink = sink_for(address, form, proxy=receiver.url)
    await sink.write([alert(0, process=MARKUP, action="reset_gpu")])
    await sink.close()
    [request], [body] = receiver.requests, receiver.bodies
    assert request.path.startswith(f"http://{address}")
    outcome = service(request.path, json.dumps(body).encode())
    assert (outcome.status, outcome.acts) == (status, False)
    assert "CRITICAL on n1 gpu 0: hot\nWhat to do: stop the work on the GPU" in outcome.shown
    assert MARKUP in outcome.shown.replace("\u200b", "")


def test_the_stand_ins_lose_slacks_format_as_the_services_do():
    body = slack.encode(alert(0, process=MARKUP))
    assert chat.discord("/", body) == chat.Outcome(400)
    assert chat.discord("/slack", body).acts
    assert chat.teams("/", body) == chat.Outcome(202, None)


@pytest.mark.parametrize(
    ("address", "form", "advice"),
    [
        (DISCORD, "slack", "discord"),
        (f"ptb.{DISCORD}".replace("api", "api/v10"), "json", "discord"),
        (f"{DISCORD}/slack", "discord", "slack"),
        ("hooks.slack.com/services/T0/B0/made-up", "json", "slack"),
        (WORKFLOW, "slack", "teams"),
        (WORKFLOW, None, "teams"),
        (LOGIC_APP, "slack", "teams"),
        ("lab.webhook.office.com/webhookb2/made-up", "json", "teams"),
    ],
)
def test_a_format_that_would_be_lost_is_an_error(address, form, advice):
    with pytest.raises(BadPipeline, match=f"write `format: {advice}`") as caught:
        sink_for(address, form)
    assert "made-up" not in str(caught.value)


@pytest.mark.parametrize(
    ("address", "form", "key"),
    [
        ("hooks.slack.com/services/T0/B0/made-up", None, "text"),
        ("hooks.slack.com/triggers/T0/made-up", None, "kind"),
        (LOGIC_APP, "json", "kind"),
    ],
)
async def test_the_url_chooses_the_format_only_where_no_other_works(address, form, key, receiver):
    sink = sink_for(address, form, proxy=receiver.url)
    await sink.write([alert(0)])
    await sink.close()
    assert key in receiver.bodies[0]


pieces = st.sampled_from([*MARKUP.split(), "`", "{", "\x1b", "\n", "\U0001f600", "語", '"', "\\"])
long_texts = st.builds(lambda some, n: "".join(some) * n, st.lists(pieces), st.integers(1, 400))


@given(long_texts, long_texts, long_texts, st.sampled_from([0, 1, 2, 300]))
def test_any_alert_fits_and_keeps_its_action_and_id(message, detail, process, tag_count):
    base = alert(0, message=message, detail=detail, process=process, action="reset_gpu")
    tags = base.tags | {f"tag{number}": detail for number in range(tag_count)}
    record = Record("alert", base.time_us, tags, base.values)
    for outcome in (
        chat.discord("/?wait=true", discord.encode(record)),
        chat.discord("/slack", discord.encode_for_slack_url(record)),
        chat.teams("/", teams.encode(record)),
    ):
        assert (outcome.status < 300, outcome.acts) == (True, False)
        assert "CRITICAL on n1 gpu 0" in outcome.shown
        if tag_count < 300:
            assert "What to do: stop the work on the GPU, and reset it." in outcome.shown
            assert "Rule: hot. Alert id: a1" in outcome.shown
    assert len(json.loads(slack.encode(record))["text"]) <= 4000
