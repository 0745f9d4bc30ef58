// Refreshes a page by patching only the nodes that differ, which preserves focus, input, selections and clicks.
"use strict";

const FETCH_TIMEOUT_MS = 5000;
const LOCAL_TIME = new Intl.DateTimeFormat("en-GB", {
  year: "numeric", month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", timeZoneName: "short",
});

function showLocalTimes(root) {
  for (const time of root.querySelectorAll("time[datetime]")) {
    time.textContent = LOCAL_TIME.format(new Date(time.dateTime));
  }
}

function patchAttributes(current, updated) {
  for (const name of new Set([...current.getAttributeNames(), ...updated.getAttributeNames()])) {
    const value = updated.getAttribute(name);
    if (name === "open" || value === current.getAttribute(name)) continue;  // the user controls <details>
    if (value === null) current.removeAttribute(name);
    else current.setAttribute(name, value);
  }
}

// Children with an id are matched by it, so that a row keeps its element when it moves. Others are matched by order.
function patchChildren(current, updated) {
  const getKey = (node) => `${node.nodeName}#${node.id || ""}`;
  const unused = new Map();
  for (const child of current.childNodes) {
    unused.set(getKey(child), [...(unused.get(getKey(child)) || []), child]);
  }
  const children = [...updated.childNodes].map((child) => {
    const match = unused.get(getKey(child))?.shift();
    return match ? patchNode(match, child) : child;
  });
  for (const child of [...unused.values()].flat()) child.remove();
  children.forEach((child, index) => {
    if (current.childNodes[index] !== child) current.insertBefore(child, current.childNodes[index] || null);
  });
}

function patchNode(current, updated) {
  if (current.nodeType !== Node.ELEMENT_NODE) {
    if (current.nodeValue !== updated.nodeValue) current.nodeValue = updated.nodeValue;
  } else if (!current.isEqualNode(updated) && !current.hasAttribute("data-keep")) {
    patchAttributes(current, updated);
    patchChildren(current, updated);
  }
  return current;
}

function showOffline(isOffline) {
  document.getElementById("offline").hidden = !isOffline;
  document.body.classList.toggle("offline", isOffline);
}

async function refreshPage() {
  // location.href may contain a password, which fetch rejects.
  const url = location.origin + location.pathname + location.search;
  const response = await fetch(url, { cache: "no-store", signal: AbortSignal.timeout(FETCH_TIMEOUT_MS) });
  // Accept any page with a #live element, including the 404 page of a deleted station.
  const updated = new DOMParser().parseFromString(await response.text(), "text/html");
  const live = updated.getElementById("live");
  if (!live) throw new Error(response.statusText);
  showLocalTimes(live);
  const focused = document.activeElement;
  patchNode(document.getElementById("live"), live);
  if (focused !== document.activeElement && focused.isConnected) focused.focus({ preventScroll: true });
  document.title = updated.title;
  document.dispatchEvent(new Event("refreshed"));
}

let timer = null;  // null while a request is in progress

function scheduleRefresh() {
  timer = setTimeout(refreshNow, 1000 * document.getElementById("live").dataset.refreshS);
}

async function refreshNow() {
  clearTimeout(timer);
  timer = null;
  if (!document.hidden) await refreshPage().then(() => showOffline(false), () => showOffline(true));
  scheduleRefresh();
}

document.addEventListener("visibilitychange", () => {
  if (timer !== null) refreshNow();
});
// A form's edited fields survive Back, and a link to the same page. They would then disagree with the page's content.
const resetForms = () => [...document.forms].forEach((form) => form.reset());
addEventListener("pageshow", resetForms);
addEventListener("click", (event) => {
  if (event.target.closest("a[href*='#']")) resetForms();
});
showLocalTimes(document);
scheduleRefresh();
