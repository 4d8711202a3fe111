// Shows the page that the address names: #/PAGE/NAME?PARAMETERS.

import { saved } from "./api.js";
import { empty, fill, h, onKeys, report } from "./dom.js";
import { funnelPage } from "./funnel.js";
import { modelsPage } from "./models.js";
import { playgroundPage } from "./playground.js";
import { runsPage } from "./runs.js";
import { trajectoriesPage } from "./trajectories.js";

const PAGES = { runs: runsPage, trajectories: trajectoriesPage, models: modelsPage, funnel: funnelPage, playground: playgroundPage };
const ERROR_TITLES = { 401: "This needs an API key", 403: "This key may not see that", 404: "There is no such thing" };

const [main, access, keys, accessButton] = ["main", "#access", "#keys", "#open-access"].map((one) => document.querySelector(one));
const tabs = [...document.querySelectorAll("header nav a")];
let visit = new AbortController();

async function show() {
  visit.abort();
  visit = new AbortController();
  const { signal } = visit;
  const [, wanted, name = "", query] = location.hash.match(/^#\/(\w+)(?:\/([^?]*))?(?:\?(.*))?$/) ?? [];
  const page = Object.hasOwn(PAGES, wanted) ? wanted : "runs";
  for (const tab of tabs) tab.setAttribute("aria-current", tab.hash === `#/${page}` ? "page" : "false");
  fill(accessButton, saved("project") ? `Project: ${saved("project")}` : "Project and key");
  report();
  main.setAttribute("aria-busy", "true");
  let content;
  try {
    const parameters = Object.fromEntries(new URLSearchParams(query));
    content = await PAGES[page]({ name: decodeURIComponent(name), parameters, signal });
  } catch (error) {
    content = failure(error);
  }
  if (signal.aborted) return;
  fill(main, content).removeAttribute("aria-busy");
  document.title = `${main.querySelector("h1")?.firstChild.textContent ?? "Console"} · afm`;
  (main.querySelector("[autofocus]") ?? main).focus();
  scrollTo(0, 0);
}

function failure({ status, message }) {
  const [label, onclick] = status === 401 || status === 403 ? ["Enter a key", openAccess] : ["Try again", show];
  const notice = empty(ERROR_TITLES[status] ?? "That did not work", message);
  notice.append(h("button.primary", { autofocus: true, onclick }, label));
  return notice;
}

function openAccess() {
  for (const input of access.querySelectorAll("input")) input.value = saved(input.name);
  access.showModal();
  access.querySelector("input").select(); // A pasted key replaces the old one, which shows only as dots.
}

access.addEventListener("submit", () => {
  for (const input of access.querySelectorAll("input")) sessionStorage.setItem(input.name, input.value.trim());
  show();
});
document.querySelector("#close-access").addEventListener("click", () => access.close());
accessButton.addEventListener("click", openAccess);
document.querySelector("#open-keys").addEventListener("click", () => keys.showModal());
main.addEventListener("keydown", ({ key }) => key === "Escape" && main.focus({ preventScroll: true }));
onKeys({
  ...Object.fromEntries(tabs.map((tab, index) => [index + 1, () => tab.click()])),
  "/": () => main.querySelector("input, textarea, select")?.focus(),
  "?": () => keys.showModal(),
});
addEventListener("hashchange", show);
show();
