// Polls for new calls: it refreshes the list of calls, or reloads the page of an empty ledger.
const POLL_MS = 2000;
const list = document.querySelector("[data-live]");
const button = document.querySelector("[data-live-switch]");
const status = button?.querySelector("[role=status]");
const isOn = () => button.ariaPressed === "true";
let shownHtml = list?.innerHTML;

// Fetches this page again and swaps in its list. Returns the text for the Live button.
async function refreshList() {
  const response = await fetch(location.href);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const latest = page.querySelector("[data-live]");
  if (!latest) throw new Error(`status ${response.status}`);
  // Replacing the rows would lose the reader's focus or text selection.
  if (list.querySelector(":focus-visible") || !getSelection().isCollapsed) return "Waiting";
  if (latest.innerHTML === shownHtml || !isOn()) return "Live";
  const scrollLeft = list.querySelector(".scroll")?.scrollLeft;
  shownHtml = latest.innerHTML;
  list.replaceChildren(...latest.childNodes);
  list.querySelector(".scroll")?.scrollTo({ left: scrollLeft });
  return "Live";
}

async function poll() {
  const started = performance.now();
  if (isOn() && !document.hidden) {
    const text = await refreshList().catch(() => "Not connected");
    if (isOn() && status.textContent !== text) status.textContent = text;
  }
  // A slow query is repeated less often, so that an open tab never keeps the server busy.
  setTimeout(poll, Math.max(POLL_MS, 10 * (performance.now() - started)));
}

async function reloadOnFirstCall() {
  if (document.hidden) return;
  const page = await fetch("/api/calls?limit=1").then((response) => response.json(), () => ({}));
  if (page.calls?.length) location.reload();
}

if (document.querySelector("[data-empty-ledger]")) {
  setInterval(reloadOnFirstCall, POLL_MS);
} else {
  button.addEventListener("click", () => {
    button.ariaPressed = String(!isOn());
    status.textContent = isOn() ? "Live" : "Paused";
  });
  setTimeout(poll, POLL_MS);
}
