// The filter form: joins its three fields into one condition, and suggests values.
const form = document.querySelector("[data-filter]");

form.addEventListener("formdata", ({ formData }) => {
  const parts = ["field", "match", "value"];
  formData.append("where", parts.map((name) => formData.get(name).trim()).join(""));
  for (const name of parts) formData.delete(name);
});

async function suggest() {
  const by = form.elements.field.value;
  const reply = await fetch(`/api/explore?${new URLSearchParams({ by, split: "", limit: 50 })}`);
  const { rows = [] } = await reply.json();
  const values = rows.map((row) => row.value).filter((value) => value !== null);
  if (by !== form.elements.field.value) return;
  form.querySelector("datalist").replaceChildren(...values.map((value) => new Option(value, value)));
}

form.elements.field.addEventListener("change", suggest);
form.parentElement.addEventListener("toggle", ({ target }) => target.open && suggest());
