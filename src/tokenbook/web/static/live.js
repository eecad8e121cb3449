// Keeps the first page of the log up to date, by asking for the same page again.
const EVERY_MS = 2000;
const log = document.querySelector("[data-live]");
const button = document.querySelector("[data-live-switch]");
const state = button.querySelector("[role=status]");
const isOn = () => button.ariaPressed === "true";
let shown = log.innerHTML;

async function refresh() {
  const reply = await fetch(location.href);
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  const fresh = page.querySelector("[data-live]");
  if (!fresh) throw new Error(`status ${reply.status}`);
  // Replacing the rows would take the focus, or a selection, from under the reader.
  if (log.querySelector(":focus-visible") || !getSelection().isCollapsed) return "Waiting";
  if (fresh.innerHTML === shown || !isOn()) return "Live";
  const scrolled = log.querySelector(".scroll")?.scrollLeft;
  shown = fresh.innerHTML;
  log.replaceChildren(...fresh.childNodes);
  log.querySelector(".scroll")?.scrollTo({ left: scrolled });
  return "Live";
}

async function poll() {
  const began = performance.now();
  if (isOn() && !document.hidden) {
    const word = await refresh().catch(() => "Not connected");
    if (isOn() && state.textContent !== word) state.textContent = word;
  }
  // A slow question is asked less often, so that an open tab never keeps the server busy.
  setTimeout(poll, Math.max(EVERY_MS, 10 * (performance.now() - began)));
}

button.addEventListener("click", () => {
  button.ariaPressed = String(!isOn());
  state.textContent = isOn() ? "Live" : "Paused";
});
setTimeout(poll, EVERY_MS);
