// One attempt of a run, as it goes on: its stages, curves, results and settings. All of it is that attempt's own.

import { call } from "./api.js";
import { attemptAddress, attemptTable, currentStage, durationOf, starterOf } from "./attempts.js";
import { trainingCurves } from "./curves.js";
import { differenceOf, differences } from "./differences.js";
import { badge, crumbs, facts, fill, h, heading, link, matrix, muted, poll, redrawing, section, select } from "./dom.js";
import { count, counted, dollars, duration, inWords, moment, perThousand, setting } from "./format.js";
import { gateBadge, gateCard } from "./gate.js";
import { accuracyOf, metricsTable, wrongOf } from "./metrics.js";
import { costPlots, modeTables } from "./modes.js";
import { to } from "./session.js";

const CURVE_SECONDS = 2;
const RECORD_SECONDS = 4;

/** With no attempt named, the page moves on to each new one. */
export async function runPage({ name, parameters, signal }) {
  const [top, charts, outcome, settings] = ["div.stack", "div.stack", "div.stack", "section"].map((kind) => h(kind));
  const [stages, total, attemptList] = [h("ol.stages"), h("span.count"), attemptTable({ ofOneRun: true, signal })];
  const history = h("section", h("div.heading", h("h2", "Attempts", total), attemptList.button), attemptList.elements);
  const drawTop = redrawing(top, ([attempt, attempts]) => topOf(attempt, attempts));
  const drawStages = redrawing(stages, (all) => all.map(stageItem));
  const drawOutcome = redrawing(outcome, (attempt) => [attempt.gate && section("Gate", gateCard(attempt.gate)), evaluations(attempt), attempt.plots && costPlots(attempt.plots), modeTables(attempt.modes)]);
  const drawSettings = redrawing(settings, settingsOf);
  let [attempt, attempts, curves, asked] = [null, [], null, 0];

  async function refresh() {
    const shown = attempt?.number;
    if (Date.now() - asked >= 1000 * RECORD_SECONDS) {
      attempt = await call("run", { run: name, attempt: parameters.attempt ?? 0 }, signal);
      if (attempt.number !== shown) curves = trainingCurves([{ ...attempt, label: name }], signal);
      [attempts, asked] = [await call("runs", { run: name }, signal), Date.now()];
    }
    await Promise.all([curves.follow(), attemptList.draw(attempts)]);
    if (charts.firstChild !== curves.elements[0]) fill(charts, curves.elements);
    const { run, number, evaluations, comparisons, modes, plots, split, gate } = attempt;
    drawTop([attempt, attempts.map(({ number, state }) => ({ number, state }))]);
    drawStages(attempt.stages.map((stage) => ({ ...stage, run, number, latest: curves.latestOf(stage.name), old: oldResult(stage, attempt, attempts) })));
    drawOutcome({ run, number, evaluations, comparisons, modes, plots, split, gate, checkpoints: Object.fromEntries(attempt.stages.map(({ name, artifacts }) => [name, artifacts.checkpoint])) });
    drawSettings(attempt.settings);
    fill(total, count(attempts.length));
    history.hidden = attempts.length < 2;
  }

  await refresh();
  poll(CURVE_SECONDS, refresh, signal);
  return [top, stages, charts, outcome, history, settings];
}

function topOf(attempt, attempts) {
  const { run, number, state, reason, started, command, spending } = attempt;
  const onchange = ({ target }) => location.assign(attemptAddress({ run, number: target.value }));
  const choices = attempts.map((one) => [one.number, `Attempt ${one.number}: ${one.state}`]);
  const stage = currentStage(attempt);
  const result = attempt.evaluations.rl ?? attempt.evaluations.sft ?? attempt.evaluations.base;
  const ending = state === "done" ? "" : `${state[0].toUpperCase()}${state.slice(1)}${stage ? ` in ${stage}` : ""}. `;
  return [
    crumbs([to("runs"), "Runs"]),
    heading(
      [run, badge(state), attempt.gate && gateBadge(attempt.gate.decision)],
      attempts.length > 1 && select({ id: "attempt", "aria-label": "Attempt", onchange }, choices, number),
      h("a.button", { href: to("trajectories", "", { run, attempt: number }) }, "Trajectories"),
    ),
    facts({
      [attempt.split === "test" ? "Test accuracy" : "Validation accuracy"]: result && accuracyOf(result),
      "1,000 right answers": result?.cost_of_pass != null && h("b", perThousand(result.cost_of_pass)),
      Attempt: `${number} of ${attempts[0].number}`,
      Started: moment(started),
      Took: durationOf(attempt),
      By: starterOf(attempt),
      Command: command && h("code", command),
      "External calls, in all attempts": spending.calls > 0 && `${count(spending.calls)}, for ${dollars(spending.dollars)}`,
    }),
    number < attempts[0].number && h("p.callout", { "data-kind": "accent" }, "This is an earlier attempt. ", link(to("runs", run), "See the latest"), "."),
    state !== "running" && (reason || ending) && h("p.callout.ending", { "data-kind": state === "done" ? (attempt.gate?.decision ?? "none") : state }, h("b", ending), reason),
  ];
}

/** For a stage that this attempt did not reach, the number of the last one before it that has a result there. */
function oldResult({ name, state }, { number }, attempts) {
  const hasOne = (earlier) => earlier.number < number && earlier.stages.some((stage) => stage.name === name && ["done", "reused"].includes(stage.state));
  return state === "not_reached" && attempts.find(hasOne)?.number;
}

/** A gate's stage takes the colour of its decision, since finishing is not passing. */
function stageItem({ run, number, name, state, attempts, headline, seconds, artifacts, latest, old }) {
  const isFinished = state === "done" || state === "reused";
  const isGate = name === "promote" && isFinished && headline;
  const kind = isGate ? headline : isFinished ? "done" : old ? "old" : ["pending", "not_reached"].includes(state) ? "waiting" : state;
  const earlier = (number) => link(attemptAddress({ run, number }), `attempt ${number}`);
  const step = latest && `step ${count(latest.step)}${latest.total_steps ? ` of ${count(latest.total_steps)}` : ""}`;
  return h(
    "li.card",
    { "data-kind": kind, "data-stage": name },
    h("div", h("b", artifacts.runs ? link(to("funnel", run, { attempt: number }), name) : name), seconds != null && muted(duration(seconds))),
    !isFinished && h("p", h("span.state", state === "pending" ? "to come" : inWords(state)), step && `${state === "running" ? "," : " at"} ${step}`),
    state === "running" && h("progress", { "aria-label": name, ...(latest?.total_steps > 0 && { value: latest.step, max: latest.total_steps }) }),
    headline && h("p", isGate ? badge(headline) : headline),
    state === "reused" && h("p", "reused", attempts.length > 0 && [" from ", earlier(attempts.at(-1))]),
    state !== "reused" && attempts.length > 1 && h("p", "resumed from ", earlier(attempts.at(-2))),
    old && h("p", "old result in ", earlier(old)),
  );
}

function evaluations({ run, number, evaluations, comparisons, modes, split, checkpoints }) {
  const labels = Object.keys(evaluations);
  const episodes = (evaluation, more) => to("trajectories", "", { run, attempt: number, stage: "evaluate", evaluation, ...more });
  const pairs = Object.keys(comparisons).map((name) => name.split("_vs_"));
  const beside = (label) => {
    const before = pairs.find(([after]) => after === label)?.[1].split("_")[0];
    return before && link(episodes(label, { beside: checkpoints[before] }), `Beside ${before}`);
  };
  const rows = [
    ["Wrong answers", ...labels.map((label) => link(episodes(label, { verdict: "wrong" }), counted(wrongOf(evaluations[label]), "wrong answer")))],
    ["Episodes", ...labels.map((label) => h("span.wraps", link(episodes(label), `All ${count(evaluations[label].tasks)}`), beside(label), modes[label] && link(episodes(`${label}_forced`), "Forced")))],
  ];
  const changes = Object.entries(comparisons).map(([name, found]) => differenceOf(inWords(name.replace("_vs_", " against ")), found));
  const columns = labels.map((label) => ({ header: inWords(label), metrics: evaluations[label] }));
  return labels.length > 0 && section(split === "test" ? "Evaluation" : "Evaluation on the validation tasks", metricsTable(columns, rows), changes.length > 0 && differences("Checkpoints", changes));
}

function settingsOf(settings) {
  const rows = Object.entries(settings).filter(([, value]) => value != null);
  return [
    h("div.heading", h("h2", "Settings")),
    h("details", h("summary", `The recipe's ${counted(rows.length, "setting")}, defaults included`), matrix(["Setting", "Value"], rows.map(([path, value]) => [path, h("code", setting(value))]))),
  ];
}
