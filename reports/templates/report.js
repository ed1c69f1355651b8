"use strict";
// The page reads without this script; it adds filtering, copying, the theme switch and opening of links.
const root = document.documentElement;
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
root.classList.add("scripted");

byId("theme").addEventListener("click", () => {
  const dark = (root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "")) === "dark";
  root.dataset.theme = dark ? "light" : "dark";
});

const filters = byId("filters");
const findings = all(".finding");
const words = (item) => all(":scope > summary, .causes", item).map((part) => part.textContent).join(" ").toLowerCase();
const searchable = [
  ...all(".subject").map((item) => [item, words(item)]),
  ...findings.map((item) => [item, `${words(item)} ${byId(item.dataset.subject).firstElementChild.textContent.toLowerCase()}`]),
];

function filter() {
  const terms = byId("query").value.toLowerCase().split(/\s+/);
  const verdict = filters.elements.verdict.value;
  for (const [item, text] of searchable) {
    item.hidden = (verdict !== "" && item.dataset.verdict !== verdict) || !terms.every((term) => text.includes(term));
  }
  for (const finding of findings) if (!finding.hidden) byId(finding.dataset.subject).hidden = false;
  for (const item of all("[data-follows]")) item.hidden = byId(item.dataset.follows).hidden;
  for (const group of all("[data-group]")) {
    group.hidden = all("[data-verdict], [data-follows]", group).every((item) => item.hidden);
  }
  byId("no-match").hidden = searchable.some(([item]) => !item.hidden);
}
filters?.addEventListener("input", filter);
filters?.addEventListener("submit", (event) => event.preventDefault());

byId("fold")?.addEventListener("click", ({ target }) => {
  const open = target.textContent === "Open all";
  for (const finding of findings) finding.open = open;
  target.textContent = open ? "Close all" : "Open all";
});

function reveal(fragment) {
  const target = byId(fragment.slice(1));
  if (!target) return;
  if (target.closest("[hidden]")) {
    filters.reset();
    filter();
  }
  if (target instanceof HTMLDetailsElement) target.open = true;
  target.scrollIntoView();
}
addEventListener("hashchange", () => reveal(location.hash));
reveal(location.hash);

async function copy(button) {
  const source = button.parentElement.querySelector("pre");
  let copied = true;
  try {
    await navigator.clipboard.writeText(source.textContent);
  } catch {
    // A page served over plain HTTP, as CI artifacts often are, has no clipboard API.
    source.closest("details").open = true;
    getSelection().selectAllChildren(source);
    copied = document.execCommand("copy");
  }
  button.textContent = copied ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

addEventListener("click", ({ target }) => {
  if (target.matches(".copyable button")) copy(target);
  // Following the link that is already in the address bar fires no hashchange.
  if (target.matches("a") && target.hash === location.hash) reveal(target.hash);
});
