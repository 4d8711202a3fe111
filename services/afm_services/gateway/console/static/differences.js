// Paired differences in accuracy, with their intervals on one scale.

import { h, svg, table } from "./dom.js";
import { change, count, signed } from "./format.js";

const withInterval = (format, value, interval) => [h("b", format(value)), interval && h("span.muted", ` (${interval.map(format).join(" to ")})`)];

const UNBOUNDED = 1e6 - 1; // A resample in which nothing was right.

export const accuracyChange = ({ value, interval }) => withInterval(signed, value, interval);

export const costChange = ({ cost_change: value, cost_change_interval: interval }) =>
  interval?.[1] >= UNBOUNDED ? [h("b", change(value)), h("span.muted", ` (${change(interval[0])} or more)`)] : withInterval(change, value, interval);

/** A row for a whole comparison. A slice's has no cost. */
export const differenceOf = (label, { accuracy, cost_change, cost_change_interval }) => ({ label, ...accuracy, cost_change, cost_change_interval });

/** A line stands at zero, and a dashed one at a gate's `margin`. A colour says that the whole interval is on one side. */
export function differences(header, rows, margin = 0) {
  const ends = [-margin, 0, ...rows.flatMap(({ interval }) => interval)];
  const [low, high] = [Math.min(...ends), Math.max(...ends)];
  const x = (share) => `${3 + (94 * (share - low)) / (high - low || 1)}%`;
  const rule = (kind, share) => svg(`line.${kind}`, { x1: x(share), x2: x(share), y1: 0, y2: "100%" });
  const plot = ({ value, interval }) =>
    svg(
      "svg.interval",
      { "aria-hidden": "true", "data-kind": interval[1] < -margin ? "fail" : interval[0] > -margin ? "pass" : "inconclusive" },
      rule("zero", 0),
      margin > 0 && rule("margin", -margin),
      svg("line.reach", { x1: x(interval[0]), x2: x(interval[1]), y1: "50%", y2: "50%" }),
      svg("circle", { cx: x(value), cy: "50%", r: 4 }),
    );
  const drawn = table(
    [header, "Tasks", "Accuracy, in points", margin ? `Against 0 and the margin of ${signed(-margin)}` : "Against 0", "Cost of pass"],
    rows.map((row) => [
      row.label,
      count(row.tasks),
      accuracyChange(row),
      plot(row),
      "cost_change" in row && costChange(row),
    ]),
  );
  drawn.classList.add("differences");
  return drawn;
}
