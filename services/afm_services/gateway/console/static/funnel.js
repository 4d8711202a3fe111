// What became of a distillation's runs.

import { call } from "./api.js";
import { empty, h, heading, metricCards, section, select, table, to } from "./dom.js";
import { count, dollars, percent } from "./format.js";
import { modeBar } from "./modes.js";

const PURPOSES = {
  reading: "Imported rows can be read",
  overlap: "The task is not held out",
  teacher: "The teacher gave an answer",
  complexity: "It took enough steps",
  quality: "It is right, and not wasteful",
  reflection: "It checked its work",
  conversion: "It fits the student's dialect",
  duplicates: "No other teacher run has its text",
  routing: "Its mode suits the task",
};

export async function funnelPage({ name, signal }) {
  const names = await call("funnels", {}, signal);
  const run = name || names[0];
  if (!run) {
    const advice = "Distillation has teacher models solve your tasks, and keeps the teacher runs that are worth learning from.";
    return [heading("Filter report"), empty("Nothing has been distilled yet", advice, "afm init", "afm distill recipe.yaml")];
  }
  const funnel = await call("funnel", { run }, signal);
  const picker = select({ "aria-label": "Run", onchange: ({ target }) => location.assign(to("funnel", target.value)) }, names.map((one) => [one]), run);
  const share = (runs) => runs / (funnel.runs || 1);
  const part = (kind, runs) => h("i", { "data-kind": kind, style: { width: `${100 * share(runs)}%` } });
  const stages = funnel.stages.map(({ stage, entered, dropped }) => {
    const lost = Object.values(dropped).reduce((sum, runs) => sum + runs, 0);
    return [
      [h("b", stage), h("small.muted", PURPOSES[stage])],
      h("div.bar.wide", part("accent", entered - lost), part("fail", lost)),
      count(entered - lost),
      h("span.wraps", Object.entries(dropped).map(([reason, runs]) => h("span.badge", { "data-kind": "fail" }, `${reason} ${count(runs)}`))),
    ];
  });
  const worst = funnel.stages.flatMap(({ dropped }) => Object.entries(dropped)).sort((one, other) => other[1] - one[1])[0];
  const roles = Object.entries(funnel.usage).map(([role, used]) => [
    role,
    ...[used.input_tokens, used.output_tokens, used.tool_calls].map(count),
    dollars(used.full_cost),
  ]);
  return [
    heading("Filter report", picker, h("a.button", { href: to("trajectories", "", { run, stage: "distill" }) }, "Kept trajectories")),
    metricCards({
      "Teacher runs": count(funnel.runs),
      Kept: [count(funnel.kept), h("small.muted", percent(share(funnel.kept)))],
      "Corrected themselves": count(funnel.self_corrected),
      "Rows to train on": count(funnel.rows),
    }),
    table(["Filter", "Share of teacher runs", "Passed", "Dropped"], stages),
    worst && h("p.muted", "To read the dropped teacher runs: ", h("code", `afm funnel ${run} --reason ${worst[0]}`)),
    funnel.kept > 0 &&
      section("Modes of the kept teacher runs", h("div.card.padded", modeBar(Object.fromEntries(Object.entries(funnel.modes).map(([mode, runs]) => [mode, runs / funnel.kept]))))),
    roles.length > 0 && section("What the teachers used", table(["Role", "Input tokens", "Output tokens", "Tool calls", "Cost"], roles)),
  ];
}
