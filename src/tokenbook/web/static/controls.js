// The theme switch, copy buttons, menus and the filter form.
const root = document.documentElement;
const openMenus = () => document.querySelectorAll(".menu[open]");

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
  root.dataset.theme = localStorage.theme = theme;
}

async function copy(button) {
  const text = button.parentElement.querySelector("pre");
  getSelection().selectAllChildren(text);
  // Browsers allow clipboard access only on loopback or over TLS.
  await navigator.clipboard?.writeText(text.textContent);
  button.textContent = navigator.clipboard ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

document.addEventListener("click", ({ target }) => {
  if (target.closest("[data-theme-switch]")) switchTheme();
  if (target.matches(".snippet button")) copy(target);
  for (const menu of openMenus()) menu.open = menu.contains(target);
});

document.addEventListener("keydown", ({ key }) => {
  for (const menu of key === "Escape" ? openMenus() : []) {
    menu.open = false;
    menu.querySelector("summary").focus();
  }
});

async function suggestValues(form) {
  const by = form.elements.field.value;
  const response = await fetch(`/api/explore?${new URLSearchParams({ by, split: "", limit: 50 })}`);
  const { rows = [] } = await response.json();
  const values = rows.map((row) => row.value).filter((value) => value !== null);
  if (by !== form.elements.field.value) return;
  form.querySelector("datalist").replaceChildren(...values.map((value) => new Option(value, value)));
}

for (const form of document.querySelectorAll("[data-filter]")) {
  // Join the form's three fields into one `where` parameter.
  form.addEventListener("formdata", ({ formData }) => {
    const parts = ["field", "match", "value"];
    formData.append("where", parts.map((name) => formData.get(name).trim()).join(""));
    for (const name of parts) formData.delete(name);
  });
  form.elements.field.addEventListener("change", () => suggestValues(form));
  form.parentElement.addEventListener("toggle", ({ target }) => target.open && suggestValues(form));
}
