// Accuracy against cost, and each checkpoint's own choice of mode against its forced modes and the oracle.

import { accuracyChange, costChange } from "./differences.js";
import { h, matrix, muted, section, svg } from "./dom.js";
import { count, counted, fixed, percent, perThousand, tenths } from "./format.js";
import { accuracyOf } from "./metrics.js";

const MOST_OPEN_SLICES = 5;
const ORACLE =
  "The oracle takes, for each task, the forced mode that was right most often, and the cheapest of those. It picks after seeing the results, so it also collects lucky answers: no router can be expected to reach it.";

const colourOf = (index) => `run-${index}`;
const shape = (label, d, more) => svg(label === "adaptive" ? "path.shape.filled" : "path.shape", { d, ...more });

/** The server has laid the plots out, as it does for the HTML report. */
export function costPlots({ models, shapes, overall, slices }) {
  const draw = ({ title, marks, x_ticks, y_ticks }) =>
    h(
      "figure.card.chart.costs",
      h("figcaption.clipped", title),
      svg(
        "svg",
        { viewBox: "0 0 400 260", role: "img", "aria-label": `Accuracy against cost of pass: ${title}` },
        y_ticks.map(([y, text]) => [svg("line.grid", { x1: 44, x2: 388, y1: y, y2: y }), svg("text", { x: 36, y: y + 4, "text-anchor": "end" }, text)]),
        x_ticks.map(([x, text]) => [svg("line.grid", { x1: x, x2: x, y1: 12, y2: 220 }), svg("text", { x, y: 240, "text-anchor": "middle" }, text)]),
        svg("text", { x: 216, y: 256, "text-anchor": "middle" }, "Cost of 1,000 right answers, on a log scale"),
        marks.map(({ model, label, text, x, y, x_interval: [x1, x2], y_interval: [y1, y2], scale }) =>
          svg(
            "g",
            { "data-kind": colourOf(model) },
            svg("title", text),
            svg("line.whisker", { x1, x2, y1: y, y2: y }),
            svg("line.whisker", { x1: x, x2: x, y1, y2 }),
            shape(label, shapes[label], { transform: `translate(${x} ${y}) scale(${scale})` }),
          ),
        ),
      ),
    );
  const legend = h(
    "div.legend",
    models.map((name, index) => h("span", h("i.swatch", { "data-kind": colourOf(index) }), name)),
    Object.entries(shapes).map(([label, d]) => h("span", svg("svg", { viewBox: "-7 -7 14 14", width: 14, "aria-hidden": "true", "data-kind": "ink" }, shape(label, d)), label)),
  );
  const [open, folded] = slices.length > MOST_OPEN_SLICES ? [[], slices] : [slices, []];
  return section(
    "Accuracy against cost",
    h("p.muted", "Higher and further left is better. The lines are 95% intervals."),
    legend,
    h("div.charts", [overall, ...open].map(draw)),
    folded.length > 0 && h("details", h("summary", `By slice (${count(folded.length)})`), h("div.charts", folded.map(draw))),
  );
}

const costOf = ({ cost_of_pass: cost, cost_of_pass_interval: interval }) => [
  h("b", perThousand(cost)),
  interval && muted(` (${interval.map((end) => fixed(4)(1000 * end)).join("-")})`),
];

function comparisonOf({ adaptive, forced, oracle, best_by_slice, against_forced, against_oracle, best_mode, against_best, agreement }) {
  const row = (name, metrics, change) => [name, accuracyOf(metrics), costOf(metrics), tenths(metrics.mean_output_tokens), change && accuracyChange(change.accuracy), change && costChange(change)];
  const rows = [
    row("Adaptive", adaptive),
    ...Object.entries(forced).map(([mode, metrics]) => row(`Forced ${mode}`, metrics, against_forced[mode])),
    best_by_slice && row("Best mode by slice", best_by_slice),
    row("Oracle", oracle, against_oracle),
  ];
  const chosen = Object.keys(forced).map((mode) => `${mode} on ${percent(adaptive.mode_share[mode])}`);
  return [
    matrix(["", "Accuracy (95%)", "1,000 right answers", "Output tokens", "Adaptive's accuracy, in points", "Adaptive's cost of pass"], rows.filter(Boolean)),
    h(
      "p.findings",
      `Against the best forced mode, which is ${best_mode}, adaptive accuracy differs by `,
      accuracyChange(against_best),
      ` points. It chose ${chosen.join(", ")}. `,
      agreement && ["It chose the oracle's mode on ", accuracyOf({ accuracy: agreement.value, accuracy_interval: agreement.interval }), ` of the ${counted(agreement.tasks, "task")} that a forced mode got right.`],
    ),
  ];
}

export function modeTables(modes) {
  return Object.entries(modes).map(([name, table]) =>
    section(
      `Modes of ${name}, on ${counted(table.tasks, "task")}`,
      comparisonOf(table),
      h("p.muted", ORACLE, table.unscored_tasks > 0 && ` Left out for an unscored episode: ${counted(table.unscored_tasks, "task")}.`),
      Object.keys(table.slices).length > 0 &&
        h(
          "details.slices",
          h("summary", `By slice (${count(Object.keys(table.slices).length)})`),
          Object.entries(table.slices).map(([tag, part]) => [h("h3", h("bdi", tag), muted(`, ${counted(part.tasks, "task")}`)), comparisonOf(part)]),
        ),
    ),
  );
}
