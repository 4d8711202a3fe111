// A table of runs, or of one run's attempts, from which some can be ticked and compared.

import { call } from "./api.js";
import { badge, fill, h, link, muted, redrawing, report, table } from "./dom.js";
import { count, duration, moment, perThousand } from "./format.js";
import { accuracyOf } from "./metrics.js";
import { versionLink } from "./models.js";
import { to } from "./session.js";

const PAGE_SIZE = 50;

export const attemptAddress = ({ run, number }) => to("runs", run, { attempt: number });

export const starterOf = ({ actor, started_by }) => (actor && started_by ? `${actor} (${started_by})` : actor || started_by);

export const durationOf = ({ started, ended }) => ended && duration((new Date(ended) - new Date(started)) / 1000);

/** The stage in which an attempt is, or ended early. */
export const currentStage = ({ state, stages }) => state !== "done" && stages.find((stage) => stage.state === state)?.name;

const resultOf = ({ stages }) => stages.find(({ name }) => name === "evaluate")?.result;

/** Rows go by their runs' names, or by their numbers if they are `ofOneRun`. */
export function attemptTable({ ofOneRun, signal }) {
  const [list, ticked, results] = [h("div.attempts"), new Map(), new Map()];
  const more = h("button.more", { onclick: showMore }, "Show more");
  const button = h("button.primary", { onclick: compare });
  let [attempts, shown] = [[], PAGE_SIZE];

  function showMore() {
    shown += PAGE_SIZE;
    draw(attempts).catch(report);
  }

  /** The oldest comes first, so the others are measured against it. */
  function compare() {
    const addresses = [...ticked].sort(([, one], [, other]) => one - other).map(([address]) => address);
    location.assign(to("compare", "", { runs: addresses.join(",") }));
  }

  function drawButton() {
    button.disabled = ticked.size < 2;
    button.title = button.disabled ? "Tick two or more rows" : "";
    fill(button, ticked.size ? `Compare ${count(ticked.size)}` : "Compare");
  }

  function checkbox({ run, number, started }) {
    const address = `${run}/${number}`;
    const onchange = ({ target }) => {
      if (target.checked) ticked.set(address, new Date(started));
      else ticked.delete(address);
      drawButton();
    };
    return h("input", { type: "checkbox", id: `tick-${address}`, "aria-label": `Compare ${address}`, checked: ticked.has(address), onchange });
  }

  function row([attempt, result]) {
    const { run, number, state, reason, gate, versions } = attempt;
    const stage = currentStage(attempt);
    return [
      checkbox(attempt),
      ofOneRun ? link(attemptAddress(attempt), h("b", `Attempt ${number}`)) : [link(to("runs", run), h("b", run)), number > 1 && h("small.muted", `attempt ${number}`)],
      [badge(state), stage && muted(` in ${stage}`), state !== "done" && reason && h("small.muted.reason", { title: reason }, reason)],
      result && [accuracyOf(result), result.split === "validation" && h("small.muted", "on validation tasks")],
      result && perThousand(result.cost_of_pass),
      badge(gate),
      versions.length > 0 && h("span.wraps", versions.map(versionLink)),
      [moment(attempt.started), h("small.muted", starterOf(attempt))],
      durationOf(attempt),
    ];
  }

  const headers = ["", ofOneRun ? "Attempt" : "Run", "State", "Accuracy (95%)", "1,000 right answers", "Gate", "Versions", "Started", "Took"];
  const drawRows = redrawing(list, (rows) => rows.length > 0 && table(headers, rows.map(row)));

  /** A stage's result never changes, so each is read once. */
  async function draw(all) {
    attempts = all;
    const unread = [...new Set(attempts.slice(0, shown).map(resultOf))].filter((id) => id && !results.has(id));
    while (unread.length) {
      const ids = unread.splice(0, PAGE_SIZE);
      (await call("results", { results: ids }, signal)).forEach((result, index) => results.set(ids[index], result));
    }
    drawRows(attempts.slice(0, shown).map((attempt) => [attempt, results.get(resultOf(attempt))]));
    more.hidden = attempts.length <= shown;
  }

  drawButton();
  return { button, elements: [list, more], draw };
}
