// The charts of one training stage.

import { chart } from "./chart.js";
import { saveCsv } from "./csv.js";
import { fill, h, redrawing, select } from "./dom.js";
import { MODES, count, figure, perThousand, percent } from "./format.js";

const validated = (name, label) => [
  { name, label, colour: "accent" },
  { name: `validation/${name}`, label: "validation", colour: "ink", dots: true },
];
const alone = (name, label = name) => [{ name, label, colour: "accent" }];

const TITLES = { sft: "Supervised fine-tuning", rl: "Reinforcement learning" };
const CHARTS = {
  sft: [
    { title: "Loss", series: validated("loss", "training"), format: figure, fromZero: true },
    { title: "Gradient norm", series: alone("gradient_norm", "norm"), format: figure, fromZero: true },
  ],
  rl: [
    { title: "Reward", series: alone("reward", "mean"), format: figure },
    {
      title: "Mode shares",
      series: MODES.map((mode) => ({ name: `mode_share/${mode}`, label: mode, colour: mode })),
      format: percent,
      fromZero: true,
    },
    { title: "Cost of 1,000 right answers", series: validated("cost_of_pass", "rollouts"), format: perThousand },
    { title: "Accuracy", series: validated("accuracy", "rollouts"), format: percent },
    { title: "Output tokens", series: alone("output_tokens", "for each rollout"), format: count },
  ],
};

export function curves(run, stage) {
  const steps = [];
  const charts = CHARTS[stage].map(chart);
  const [picker, added] = [h("span"), h("div.charts")];
  const save = () => saveCsv(`${run}-${stage}.csv`, steps.map(({ step, time, values }) => ({ step, time, ...values })));
  fill(added, charts.map((one) => one.element));
  const element = h("section", h("div.heading", h("h2", TITLES[stage]), picker, h("button", { onclick: save }, "Export CSV")), added);

  function addChart({ target }) {
    charts.push(chart({ title: target.value, series: alone(target.value, "value"), format: figure }));
    added.append(charts.at(-1).element);
    charts.at(-1).draw(steps);
    target.value = "";
  }

  const offer = redrawing(picker, (names) =>
    select({ "aria-label": "Add a chart", onchange: addChart }, [["", "Add a chart…"], ...names.map((name) => [name])]),
  );

  /** A step replaces any at or above it, as when a run resumes. */
  function add(more) {
    for (const one of more) {
      while (steps.at(-1)?.step >= one.step) steps.pop();
      steps.push(one);
    }
    if (!more.length) return;
    for (const one of charts) one.draw(steps);
    offer([...new Set(steps.flatMap(({ values }) => Object.keys(values)))].sort());
  }

  return { stage, element, steps, add };
}
