// Keeps the page current, says when it has lost the server, and adds the keyboard's shortcuts.
"use strict";

const CHANGES_TIMEOUT_MS = 8000; // The server answers within 4 s, even if nothing has changed.
const PAGE_TIMEOUT_MS = 25000;
const REFRESH_MS = 4000;
const MOST_COST_MS = 1000;
const RETRY_MS = 1500;

const main = document.getElementById("main");
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const two = (number) => String(number).padStart(2, "0");

function localTime(date) {
  const day = [date.getFullYear(), date.getMonth() + 1, date.getDate()].map(two).join("-");
  return `${day} ${[date.getHours(), date.getMinutes(), date.getSeconds()].map(two).join(":")}`;
}

/** Adapts a page as the server has sent it, before it is shown or compared. */
function prepare(root) {
  for (const time of root.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    time.title = date.toString();
    if (time.classList.contains("at")) time.textContent = localTime(date);
  }
  // The map is one stop for the Tab key, and the arrow keys move within it.
  root.querySelectorAll(".map .node").forEach((node, place) => (node.tabIndex = place ? -1 : 0));
}

/** Makes an element like a fresh one, and keeps the focus, what is typed and what is unfolded. */
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.nodeValue = fresh.nodeValue);
  // An open form stays about the alerts that were shown when it was opened.
  if (old.matches("details.popover[open]")) return;
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const wanted = new Set([...fresh.children].map((child) => child.id));
  const byId = new Map();
  for (const child of [...old.children]) {
    if (child.id && wanted.has(child.id)) byId.set(child.id, child);
    else if (child.id) child.remove();
  }
  let next = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    const match = child.id ? byId.get(child.id) : next && !next.id ? next : null;
    if (!match || match.nodeName !== child.nodeName) {
      old.insertBefore(child, next);
      continue;
    }
    // Moving an element would take the focus from it, so only the space before it is dropped.
    while (match !== next && next && next.nodeType === Node.TEXT_NODE) {
      const space = next;
      next = next.nextSibling;
      space.remove();
    }
    if (match === next) next = next.nextSibling;
    else old.insertBefore(match, next);
    patch(match, child);
  }
  while (next) {
    const extra = next;
    next = next.nextSibling;
    extra.remove();
  }
}

async function get(address, timeoutMs) {
  const response = await fetch(address, { signal: AbortSignal.timeout(timeoutMs) });
  if (response.status === 401 || response.redirected) location.reload(); // The session has ended.
  if (response.status >= 500) throw new Error(`HTTP ${response.status}`);
  return response;
}

async function refresh() {
  const text = await (await get(location.href, PAGE_TIMEOUT_MS)).text();
  const page = new DOMParser().parseFromString(text, "text/html");
  const fresh = page.getElementById("main");
  if (!fresh) throw new Error("This is not the server's page");
  const isUpgraded = page.documentElement.dataset.release !== document.documentElement.dataset.release;
  if (isUpgraded) location.reload();
  const focused = document.activeElement;
  prepare(fresh);
  patch(main, fresh);
  if (focused !== document.activeElement && focused.isConnected) focused.focus({ preventScroll: true });
  document.title = page.title;
}

function showConnection(lostSince) {
  const [banner, live] = ["lost", "live"].map((id) => document.getElementById(id));
  if (!live.hidden && banner.hidden === !lostSince) return;
  banner.hidden = !lostSince;
  live.hidden = false;
  live.textContent = lostSince ? "Offline" : "Live";
  document.body.classList.toggle("offline", Boolean(lostSince));
  if (lostSince) {
    document.title = `Offline · ${document.title}`;
    banner.textContent =
      `This page has lost the server. What you see is from ${localTime(lostSince)}, ` +
      "and may no longer be true. It keeps trying.";
  }
}

const whenVisible = () =>
  new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));

async function follow() {
  let refreshed = new Date();
  let costMs = 0;
  let isStale = false;
  showConnection(null);
  for (;;) {
    // A browser allows only a few connections to one server, so a hidden tab holds none.
    while (document.hidden) {
      await whenVisible();
      isStale = true;
    }
    try {
      if (!isStale) {
        const known = Number(main.dataset.version);
        const answer = await (await get(`/v1/changes?after=${known}`, CHANGES_TIMEOUT_MS)).json();
        // A page that is slow to make is fetched less often, unless something has happened.
        const isDue = Date.now() - refreshed >= Math.max(REFRESH_MS, 20 * costMs);
        if (answer.version === known && !isDue) continue;
      }
      const started = performance.now();
      await refresh();
      // A fetch that has waited out a stall of the server says nothing of the page's cost.
      costMs = Math.min(performance.now() - started, isStale ? costMs : MOST_COST_MS);
      [refreshed, isStale] = [new Date(), false];
      showConnection(null);
      await sleep(Math.max(200, costMs));
    } catch {
      showConnection(refreshed);
      isStale = true;
      await sleep(RETRY_MS);
    }
  }
}

function moveOnMap(event) {
  const nodes = [...document.querySelectorAll(".map .node")];
  const top = nodes[0].getBoundingClientRect().top;
  const across = nodes.findIndex((node) => node.getBoundingClientRect().top > top + 2);
  const row = across > 0 ? across : nodes.length;
  const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -row, ArrowDown: row };
  if (!(event.key in steps)) return;
  event.preventDefault();
  nodes[nodes.indexOf(event.target) + steps[event.key]]?.focus();
}

let lastKey = "";
document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  const before = lastKey;
  lastKey = "";
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (key === "Escape") {
    const open = target.closest("details[open]");
    open?.removeAttribute("open");
    return open?.querySelector("summary").focus();
  }
  if (target.matches("input, select")) return;
  lastKey = key;
  if (target.matches(".map .node")) moveOnMap(event);
  if (key === "/") {
    event.preventDefault();
    document.getElementById("find")?.focus();
  } else if (before === "g") {
    [...document.querySelectorAll("[data-key]")].find((link) => link.dataset.key === key)?.click();
  }
});

document.addEventListener(
  "toggle",
  ({ target }) => target.matches(".popover[open]") && target.querySelector("input:not([type=hidden])")?.focus(),
  true,
);

prepare(main);
if (main.dataset.version) follow();
