"use strict";
// The page reads without this script; it adds filtering, copying, the theme switch and opening of links.
const root = document.documentElement;
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
root.classList.add("scripted");

// A sandboxed page, as on some CI servers, may not use storage.
function stored(storage, name, value) {
  const key = `mxcheck ${name} ${location.pathname}`;
  try {
    if (value !== undefined) window[storage].setItem(key, value);
    return window[storage].getItem(key) ?? "";
  } catch {
    return "";
  }
}

root.dataset.theme = stored("localStorage", "theme");
byId("theme").addEventListener("click", () => {
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = dark ? "light" : "dark";
  stored("localStorage", "theme", root.dataset.theme);
});

const filters = byId("filters");
const findings = all(".finding");
const searchable = all("[data-words]").map((item) => ({
  item,
  words: item.dataset.words.split(" "),
  text: `${item.dataset.words} ${item.querySelector("h3")?.textContent.toLowerCase() ?? ""}`,
}));

// A term is a whole word if the page has that word, and else the start of a word or of a part, as in "mx|fp4".
function matcher(term) {
  const isWhole = ({ words }) => words.includes(term);
  if (term === "gpu" || searchable.some(isWhole)) return isWhole;
  const start = new RegExp(`(?<![a-z0-9])(mx|nv)?${term.replace(/[^a-z0-9]/g, "\\$&")}`);
  return ({ text }) => start.test(text);
}

function filter() {
  const query = byId("query").value;
  const verdict = filters.elements.verdict.value;
  stored("sessionStorage", "query", query);
  stored("sessionStorage", "verdict", verdict);
  const tests = query.toLowerCase().split(/\s+/).filter(Boolean).map(matcher);
  for (const entry of searchable) {
    entry.item.hidden = (verdict !== "" && entry.item.dataset.verdict !== verdict) || !tests.every((test) => test(entry));
  }
  for (const finding of findings) if (!finding.hidden) byId(finding.dataset.subject).hidden = false;
  for (const item of all("[data-follows]")) item.hidden = byId(item.dataset.follows).hidden;
  for (const group of all("[data-group]")) {
    group.hidden = all("[data-verdict], [data-follows]", group).every((item) => item.hidden);
  }
  byId("no-match").hidden = searchable.some(({ item }) => !item.hidden);
}
filters?.addEventListener("input", filter);
filters?.addEventListener("submit", (event) => event.preventDefault());
if (filters) {
  byId("query").value = stored("sessionStorage", "query");
  filters.elements.verdict.value = stored("sessionStorage", "verdict");
  filter();
}

byId("fold")?.addEventListener("click", ({ target }) => {
  const open = target.textContent === "Open all";
  for (const finding of findings) finding.open = open;
  target.textContent = open ? "Close all" : "Open all";
});

function reveal(fragment) {
  const target = byId(fragment.slice(1));
  byId("gone").hidden = Boolean(target) || fragment.length < 2;
  if (!target) {
    byId("gone").firstElementChild.textContent = fragment;
    if (!byId("gone").hidden) scrollTo(0, 0);
    return;
  }
  if (filters && target.closest("[hidden]")) {
    filters.reset();
    filter();
  }
  if (target instanceof HTMLDetailsElement) target.open = true;
  target.scrollIntoView();
  (target.querySelector(":scope > summary") ?? target).focus({ preventScroll: true });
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
