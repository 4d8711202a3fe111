// The list of runs, and one run as it goes on.

import { call } from "./api.js";
import { curves } from "./curves.js";
import { badge, empty, h, heading, link, poll, redrawing, section, table, to } from "./dom.js";
import { count, counted, dollars, duration, moment, perThousand, percent } from "./format.js";
import { gateCard } from "./gate.js";
import { modeBar } from "./modes.js";
import { versionLink } from "./models.js";

const LIST_SECONDS = 5;
const CURVE_SECONDS = 2;

export const runsPage = (page) => (page.name ? oneRun(page) : allRuns(page));

async function allRuns({ signal }) {
  const list = h("div");
  const draw = redrawing(list, (runs) =>
    runs.length
      ? table(
          ["Run", "Last stage finished", "When", "Versions"],
          runs.map((run) => [
            link(to("runs", run.name), h("b", run.name)),
            run.stage,
            moment(run.updated),
            h("span.wraps", run.versions.slice(-4).map(versionLink)),
          ]),
        )
      : empty("No runs yet", "Start one in another terminal, on the same home. It appears here by itself.", "afm init", "afm run"),
  );
  const refresh = async () => draw(await call("runs", {}, signal));
  await refresh();
  poll(LIST_SECONDS, refresh, signal);
  return [heading("Runs"), list];
}

async function oneRun({ name, signal }) {
  const [stages, outcome, spent] = [h("ol.stages"), h("section"), h("span.muted")];
  const trained = ["rl", "sft"].map((stage) => curves(name, stage));
  const drawStages = redrawing(stages, (all) => all.map((stage) => stageItem(name, stage)));
  const drawOutcome = redrawing(outcome, (run) => [evaluations(name, run), run.gate && section("Gate", gateCard(run.gate))]);
  const drawSpent = redrawing(spent, (paid) => paid.calls > 0 && `${dollars(paid.dollars)} on ${counted(paid.calls, "paid call")}`);
  let [cursor, run, asked] = [0, null, 0];

  async function refresh() {
    if (Date.now() - asked >= 1000 * LIST_SECONDS) [run, asked] = [await call("run", { run: name }, signal), Date.now()];
    for (let page = { more: true }; page.more; cursor = page.cursor) {
      page = await call("curves", { run: name, cursor }, signal);
      for (const one of trained) one.add(page.steps.filter(({ stage }) => stage === one.stage));
    }
    // Steps of any stage after the next are left over from an earlier attempt.
    const next = run.stages.find((stage) => !stage.headline);
    const reached = run.stages.filter((stage) => stage.headline || stage === next).map((stage) => stage.name);
    for (const one of trained) one.element.hidden = !(one.steps.length && reached.includes(one.stage));
    const latest = trained.find((one) => one.stage === next?.name)?.steps.at(-1);
    drawStages(run.stages.map((stage) => (stage === next ? { ...stage, latest, isNext: true } : stage)));
    drawOutcome(run);
    drawSpent(run.spending);
  }

  await refresh();
  poll(CURVE_SECONDS, refresh, signal);
  const trajectories = h("a.button", { href: to("trajectories", "", { run: name }) }, "Trajectories");
  return [heading(name, spent, trajectories), stages, trained.map((one) => one.element), outcome];
}

function stageItem(run, { name, headline, seconds, finished, latest, isNext }) {
  const state = headline ? (finished ? "done" : "spoilt") : isNext ? "next" : "waiting";
  const progress = latest && [
    `step ${count(latest.step)}${latest.total_steps ? ` of ${count(latest.total_steps)}` : ""}, at ${new Date(latest.time).toLocaleTimeString()}`,
    latest.total_steps > 0 && h("progress", { value: latest.step, max: latest.total_steps, "aria-label": name }),
  ];
  return h(
    "li.card",
    { "data-state": state },
    h("div", h("b", name === "distill" && headline ? link(to("funnel", run), name) : name), headline && h("span.muted", duration(seconds))),
    h("p", name === "promote" && headline ? badge(headline) : (headline ?? progress ?? (isNext ? "not finished" : "to come"))),
    state === "spoilt" && h("p", "An outage interrupted this stage. It runs again when the run is resumed."),
  );
}

function evaluations(name, run) {
  const checkpointOf = (label) => run.stages.find((stage) => stage.name === label)?.artifacts?.checkpoint;
  const rows = Object.entries(run.evaluations).map(([label, found], index, all) => {
    const filters = { run: name, stage: "evaluate", model: checkpointOf(label) };
    const before = all[index - 1]?.[0];
    return [
      h("b", label),
      [percent(found.accuracy), found.accuracy_interval && h("small.muted", found.accuracy_interval.map(percent).join(" to "))],
      perThousand(found.cost_of_pass),
      modeBar(found.mode_share),
      [count(found.tasks), found.unscored > 0 && h("small.muted", `${count(found.unscored)} unscored`)],
      h(
        "span.wraps",
        link(to("trajectories", "", { ...filters, verdict: "wrong" }), "Wrong answers"),
        before && link(to("trajectories", "", { ...filters, beside: checkpointOf(before) }), `Beside ${before}`),
      ),
    ];
  });
  const headers = ["Checkpoint", "Accuracy", "1,000 right answers", "Modes", "Tasks", "Trajectories"];
  return rows.length > 0 && section("Evaluation", table(headers, rows));
}
