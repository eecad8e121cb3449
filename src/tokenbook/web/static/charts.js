// Tooltips, and arrow keys inside a chart, which is one stop for the Tab key.
const tip = Object.assign(document.createElement("div"), { className: "tip", hidden: true });
document.body.append(tip);

function showTip({ target }) {
  const mark = target.closest?.(".area [aria-label]");
  tip.hidden = !mark;
  if (!mark) return;
  tip.textContent = mark.getAttribute("aria-label");
  const box = mark.getBoundingClientRect();
  const fits = box.right + tip.offsetWidth + 16 < innerWidth;
  tip.style.left = `${Math.max(fits ? box.right + 8 : box.left - tip.offsetWidth - 8, 8)}px`;
  tip.style.top = `${Math.max(box.top + (box.height - tip.offsetHeight) / 2, 8)}px`;
}

for (const title of document.querySelectorAll(".area title")) {
  title.parentElement.setAttribute("aria-label", title.textContent);
  title.remove(); // Or the browser would show its own tooltip too.
}
document.addEventListener("pointerover", showTip);
document.addEventListener("focusin", showTip);
document.addEventListener("wheel", () => (tip.hidden = true), { passive: true });

for (const area of document.querySelectorAll(".area")) {
  const marks = [...area.querySelectorAll("a")];
  marks.forEach((mark, index) => (mark.tabIndex = index ? -1 : 0));
  area.addEventListener("keydown", (event) => {
    const at = marks.indexOf(event.target);
    const column = (mark) => Number(mark.dataset.column);
    const next = {
      ArrowUp: marks[at + 1],
      ArrowDown: marks[at - 1],
      ArrowRight: marks.find((mark) => column(mark) > column(event.target)),
      ArrowLeft: marks.findLast((mark) => column(mark) < column(event.target)),
      Home: marks[0],
      End: marks.at(-1),
    }[event.key];
    if (event.key === "Escape") tip.hidden = true;
    if (!next || event.altKey) return;
    event.preventDefault();
    [event.target.tabIndex, next.tabIndex] = [-1, 0];
    next.focus();
  });
}
