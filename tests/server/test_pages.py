"""Uses the server's pages in a real Chromium."""

import re
import signal

import pytest
from playwright.sync_api import expect

from gpustream.node import now_us
from tests.support.browser import chromium
from tests.support.cluster_server import HOUR_US, beat, ending, fault, job, reading
from tests.support.waiting import PATIENCE

PHONE = {"width": 375, "height": 740}
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    """A script's error or a breach of the page's security policy fails the test."""
    errors, context = [], browser.new_context()
    page = context.new_page()
    page.on("pageerror", errors.append)
    page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
    yield page
    context.close()
    assert errors == []


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_page_follows_the_cluster_and_says_when_it_has_lost_the_server(serve, page):
    server, alert = serve(), fault("n2", 1)
    page.goto(server.url)
    heading = page.get_by_role("heading", level=1)
    expect(heading).to_have_text("No agent has reported yet")
    server.send(beat("n1"), beat("n2"))
    expect(heading).to_have_text("All 2 nodes are healthy")
    server.send(alert)
    expect(heading).to_have_text("1 node needs action")
    expect(page.locator(".cause")).to_contain_text("Drain the node, and reboot it.")
    expect(page.locator(".map .cell.critical")).to_have_attribute("title", "n2 GPU 1: critical")
    server.agent.process.send_signal(signal.SIGSTOP)
    expect(page.get_by_role("alert")).to_contain_text("has lost the server")
    server.kill()
    server.start()
    server.send(ending(alert), beat("n1"), beat("n2"))
    expect(heading).to_have_text("All 2 nodes are healthy")
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator(".stream li")).to_contain_text("ended")


def test_someone_signs_in_acknowledges_and_silences_by_keyboard(serve, page):
    server = serve(agent_token="for-agents", user_token="for-people")
    server.send(fault("n1"), fault("n2"))
    page.goto(f"{server.url}/?colour=power")
    for token in ("wrong", "for-people"):
        page.get_by_label("Your name").fill("Ada")
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        page.wait_for_selector("[role=alert]" if token == "wrong" else ".cause")
    assert page.url.endswith("/?colour=power")
    # A page shows before its deferred script has run, and that script handles the focus and keys.
    page.wait_for_load_state()
    page.get_by_text("Acknowledge").press("Enter")
    expect(page.get_by_label("Note")).to_be_focused()
    page.keyboard.type("the ")
    # What is being typed outlives an update, and is not about an alert that came meanwhile.
    server.send(fault("n3"), fault("n4", code="48"))
    expect(page.locator(".cause")).to_have_count(2)
    page.keyboard.type("riser\n")
    expect(page.locator(".handling")).to_contain_text("Ada is on 2 of these: the riser")
    page.locator(".cause", has_text="Xid 79").get_by_text("Silence…").press("Enter")
    expect(page.get_by_label("Hosts")).to_have_value("n[1-3]")
    page.get_by_label("Reason").fill("new risers")
    page.keyboard.press("Enter")
    expect(page.locator("#effects")).to_contain_text("covers 3 firing alerts")
    assert server.ask("/v1/silences")["silences"][0]["by"] == "Ada"
    page.get_by_role("button", name="End now").press("Enter")
    expect(page.locator("#ended")).to_contain_text("new risers")
    page.wait_for_load_state()
    page.keyboard.type("go")
    page.wait_for_selector(".map .node")
    page.wait_for_load_state()
    page.locator(".map .node").first.press("ArrowRight")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_contain_text("n2")
    page.wait_for_load_state()
    page.keyboard.type("/48\n")
    expect(page.locator("#results tbody tr")).to_have_count(1)


def test_names_stay_text_on_every_page(serve, page):
    server, name = serve(), "<img src=x onerror=alert(1)>'\"&/../#?" + "w" * 150
    tags = {"job_id": name, "user": name, "model": name}
    alert = fault(name, tags=tags | {"rule": name}, message=name, detail=name)
    server.send(beat(name, samples=[reading(name, 0, tags)], version=name), alert)
    server.send(job(name, name, now_us() - HOUR_US, 3600, "running", tags=tags))
    server.ask("/v1/silences", {"seconds": 60, "reason": name})
    server.ask("/v1/ack", {"alert_ids": [alert.values["alert_id"]], "note": name})
    page.set_viewport_size(PHONE)
    seen, waiting = set(), ["/"]
    while waiting:
        assert page.goto(server.url + (path := waiting.pop())).status == 200, path
        assert page.locator("main img").count() == 0 and fits(page), path
        for link in page.eval_on_selector_all("a", "all => all.map(a => a.getAttribute('href'))"):
            kind = re.sub(r"=[^&]*", "", link)
            if link.startswith("/") and kind not in seen and ".csv" not in link:
                seen.add(kind)
                waiting.append(link)
    assert {"/node?host", "/gpu?host&id", "/job?id", "/silences", "/offenders?by"} <= seen


@pytest.mark.parametrize(("count", "detail"), [(1, "cards"), (2000, "tiles"), (2600, "squares")])
def test_every_node_is_on_the_map(serve, page, count, detail):
    server = serve()
    server.send(*(beat(f"n{number:04}", interval=600) for number in range(count)), fault("n0000"))
    page.set_viewport_size(PHONE)
    page.goto(server.url)
    assert page.locator(f".map.{detail} .node").count() == count and fits(page)
    # The faulty node has a sign of its own, and not only a colour.
    marked = page.locator(".map .critical").last if count == 1 else page.locator(".map > .critical")
    assert marked.evaluate("each => getComputedStyle(each, '::after').content") == '"\u00d7"'
    page.get_by_role("link", name="1 critical").click()
    expect(page.locator(".map.cards .node")).to_have_text("n0000")


def test_the_demo_has_every_view_and_two_themes(serve, page):
    server, elsewhere = serve(demo=True), []
    page.on("request", lambda each: each.url.startswith(server.url) or elsewhere.append(each.url))
    page.goto(server.url)
    expect(page.locator(".map .node")).to_have_count(64)
    expect(page.locator("#notices")).to_contain_text("Simulated")
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.get_by_label("Switch between light and dark").click()
    page.locator(".map .cell.critical").first.click()
    expect(page.locator(".charts figure")).to_have_count(6)
    assert page.evaluate(background) != light and page.locator(".plot .fault.critical").count() == 6
    page.locator("#jobs tbody a").first.click()
    expect(page.locator(".plot .band")).to_have_count(6)
    for view in ("History", "Jobs", "Offenders", "Usage"):
        page.get_by_label("Views").get_by_text(view).click()
        expect(page.locator("#results tbody tr").nth(5)).to_be_visible()
    with page.expect_download() as download:
        page.get_by_text("Download CSV").click()
    assert download.value.path().read_text().startswith("user,gpu_hours,")
    assert elsewhere == []
