// The trajectory viewer: filters, a list, and the chosen episode.

import { call } from "./api.js";
import { saveCsv } from "./csv.js";
import { badge, empty, field, fill, h, heading, link, onKeys, redrawing, report, select } from "./dom.js";
import { episodeView, isGreedy, loadEpisode, modeBadge } from "./episode.js";
import { MODES, count, counted, inWords, shortId } from "./format.js";
import { firstRunCommands, to } from "./session.js";
import { viewer } from "./viewer.js";

const WITHIN_RUN = ["attempt", "evaluation", "forced", "step"];
const FILTERS = ["run", "stage", "model", "mode", "verdict", "task_id", ...WITHIN_RUN];
const STAGES = ["distill", "rl", "evaluate", "promote", "eval"];
const FORCED = { false: "By the model", true: "Forced" };
const PAGE_SIZE = 50;
const MOST_EXPORTED = 100_000;

export async function trajectoriesPage({ parameters: state, signal }) {
  const { groups: allGroups, versions } = await call("labels", {}, signal);
  const exporter = h("button", { onclick: () => exportAll().catch(report) }, "Export CSV");
  const filters = () => Object.fromEntries(FILTERS.filter((name) => state[name]).map((name) => [name, state[name]]));
  const addressOf = (parameters) => to("trajectories", "", parameters);
  let groups = allGroups;

  /** A checkpoint or a policy that has no version is named by its place in a run. */
  function modelOf({ model, ...place }) {
    if (place.stage === "check" && place.evaluation) return place.evaluation; // Which of `afm env check`'s scripts played it.
    if (Object.hasOwn(versions, model)) return versions[model];
    if (shortId(model) === model) return model;
    const { run, attempt, stage, evaluation } = place.run ? place : (groups.find((group) => group.model === model) ?? {});
    const role = stage === "rl" ? "policy" : evaluation?.replace(/_(greedy|forced)$/, "");
    return role ? `${run}${attempt > 1 ? `/${attempt}` : ""} ${role}` : `checkpoint ${shortId(model)}`;
  }

  const nameOf = (one) => [modelOf(one), one.step && `step ${count(one.step)}`, isGreedy(one) && "greedy"].filter(Boolean).join(", ");

  async function loadPage(page_token, signal) {
    exporter.disabled ||= !page_token;
    const page = await call("trajectories", { filters: { ...filters(), page_size: PAGE_SIZE, page_token, with_total: !page_token } }, signal);
    exporter.disabled &&= !page.trajectories.length;
    const rows = page.trajectories.map((one) => ({
      id: one.id,
      content: [h("span.clipped", one.question), h("span.together", badge(one.verdict), modeBadge(one), h("small.clipped.muted", nameOf(one)))],
    }));
    return { rows, token: page.next_page_token, summary: counted(page.total, "trajectory", "trajectories") };
  }

  async function loadChosen(signal) {
    const episode = await loadEpisode(state, signal);
    const onBeside = (one) => view.choose({ beside: one?.model, other: one?.id });
    return () => episodeView(episode, { nameOf, byTokens: state.view === "tokens", onView, onBeside });
  }

  function onView(byTokens) {
    view.remember({ view: byTokens && "tokens" }, true);
    view.redraw();
  }

  async function exportAll() {
    const [found, wanted] = [[], filters()];
    exporter.disabled = true;
    try {
      for (let page_token = ""; page_token || !found.length; ) {
        const page = await call("trajectories", { filters: { ...wanted, page_size: 1000, page_token, with_total: !page_token } }, signal);
        if (page.total > MOST_EXPORTED) throw new Error(`${count(page.total)} trajectories match, and an export holds ${count(MOST_EXPORTED)}. Narrow the filters.`);
        fill(exporter, `${count(found.push(...page.trajectories))} read…`);
        if (!(page_token = page.next_page_token)) break;
      }
      saveCsv("trajectories.csv", found);
    } finally {
      fill(exporter, "Export CSV").disabled = false;
    }
  }

  /** The rows do not wait for what the filters offer. */
  async function search() {
    const { run } = state;
    const offer = async () => {
      const own = run ? (await call("labels", { run }, signal)).groups : allGroups;
      if (run === state.run) drawChoices([(groups = own), filters()]);
    };
    await Promise.all([offer().catch(() => drawChoices([[], filters()])), view.search()]);
  }

  function onchange({ target: { name, value } }) {
    const leftBehind = name === "run" ? Object.fromEntries([...WITHIN_RUN, "beside"].map((one) => [one, ""])) : {};
    view.remember({ ...leftBehind, [name]: value.trim(), id: "", other: "" });
    search();
  }

  const typed = (name, more) => h("input", { name, id: `filter-${name}`, value: state[name], placeholder: "Any", autocomplete: "off", autocapitalize: "none", type: "search", ...more });
  // An address can name what is not on offer.
  const picked = (name, values, label = (value) => value) =>
    select({ name, id: `filter-${name}` }, [...new Set(["", ...values.map(String), state[name] ?? ""])].map((value) => [value, value ? label(value) : "Any"]), state[name]);
  const valuesOf = (some, name) => [...new Set(some.map((group) => group[name]))].filter(Boolean);
  const choices = h("div.stack");
  const drawChoices = redrawing(choices, ([some]) => {
    const offers = (name) => state[name] || (state.run && valuesOf(some, name).length > 0);
    return [
      offers("attempt") && field("Attempt", picked("attempt", valuesOf(some, "attempt"))),
      field("Stage", picked("stage", [...STAGES, ...valuesOf(some, "stage")])),
      offers("evaluation") && field("Evaluation", picked("evaluation", valuesOf(some, "evaluation"), inWords)),
      (state.step || (state.run && state.stage === "rl")) && field("Step", typed("step", { inputmode: "numeric" })),
      field("Model", picked("model", valuesOf(some, "model"), (model) => modelOf({ model }))),
      field("Mode", picked("mode", MODES)),
      (state.run || state.forced) && field("Choice of mode", picked("forced", Object.keys(FORCED), (value) => FORCED[value] ?? value)),
      field("Verdict", picked("verdict", ["correct", "wrong", "unscored"])),
    ];
  });
  const runs = h("datalist", { id: "runs" }, valuesOf(allGroups, "run").map((value) => h("option", { value })));
  const form = h("div.filters", { role: "search", onchange }, field("Run", [typed("run", { list: "runs" }), runs]), choices, field("Task id", typed("task_id")));

  const nothing = () =>
    Object.keys(filters()).length
      ? empty("Nothing matches", link(to("trajectories"), "Clear the filters"))
      : empty("No trajectories yet", "Runs and evaluations store their episodes here.", ...firstRunCommands());
  const view = viewer({ label: "Trajectories", state, addressOf, loadPage, loadChosen, nothing, signal });
  await search();
  onKeys({ t: () => onView(state.view !== "tokens") }, signal);
  return [heading("Trajectories", exporter), form, view.elements];
}
