// One stored trajectory, alone or beside another episode of its task.

import { call } from "./api.js";
import { badge, h, select } from "./dom.js";
import { counted, dollars, duration } from "./format.js";
import { epilogue, messageView, segmentView } from "./transcript.js";

const MAX_EPISODES = 200;

/** Loads the trajectory, its task's other episodes, and the one of those that `other` or else the model `beside` names. */
export async function loadEpisode({ id, beside, other }, signal) {
  const own = await call("trajectory", { id }, signal);
  const episodesOf = async (model) => {
    const filters = { task_id: own.task_id, model, page_size: MAX_EPISODES };
    const { trajectories } = own.task_id ? await call("trajectories", { filters }, signal) : { trajectories: [] };
    return trajectories.filter((one) => one.id !== id && one.question === own.summary.question);
  };
  const found = await Promise.all([episodesOf(""), beside ? episodesOf(beside) : []]);
  const episodes = [...new Map(found.flat().map((one) => [one.id, one])).values()];
  const alike = (one) => one.run === own.run && one.forced_mode === own.forced_mode;
  const chosen = episodes.find((one) => one.id === other) ?? found[1].find(alike) ?? found[1][0];
  return { own, episodes, beside, other: chosen && (await call("trajectory", { id: chosen.id }, signal)) };
}

/** By roles, a conversation is its messages. The tags of a tag dialect say more than those do, so its own work stays as segments. */
function transcripts({ segments, earlier_branches, messages = [], given_messages = 0, dialect, tags }, byTokens) {
  const list = (items) => h("ol.transcript", items);
  const views = (some) => some.map((segment) => segmentView(segment, tags, byTokens));
  if (messages.length && (!byTokens || !segments.length)) {
    const own = dialect === "native" ? [] : segments.filter((segment) => segment.author !== "prompt");
    const shown = own.length ? messages.slice(0, given_messages) : messages;
    return list([shown.map((message, index) => messageView(message, index < given_messages)), views(own)]);
  }
  const branches = [...earlier_branches, segments];
  return branches.map((branch, index) => [branches.length > 1 && h("h4.branch", `Branch ${index + 1} of ${branches.length}`), list(views(branch))]);
}

function column(trajectory, nameOf, byTokens) {
  const { summary, tools = [], part_scores = {} } = trajectory;
  const tokens = summary.input_tokens + summary.output_tokens;
  const facts = [
    `${trajectory.run} ${trajectory.stage}`.trim(),
    tokens > 0 && `${summary.output_tokens.toLocaleString("en")} of ${counted(tokens, "token")} trained`,
    tokens > 0 && dollars(summary.full_cost),
    trajectory.seconds > 0 && duration(trajectory.seconds),
    trajectory.forced_mode && "its mode was forced",
    trajectory.shortened && "its context was shortened",
    tools.length > 0 && `the caller's tools: ${tools.map((tool) => tool.name).join(", ")}`,
    ...Object.entries(part_scores).map(([name, score]) => `${name} ${Number(score.toFixed(3))}`),
  ];
  return h(
    "article.card.episode",
    h(
      "div.top",
      h("h3.wraps", nameOf(trajectory.model), badge(trajectory.verdict), badge(trajectory.mode), trajectory.stop_reason !== "answered" && badge(trajectory.stop_reason)),
      h("p.muted", facts.filter(Boolean).join(" · ")),
    ),
    transcripts(trajectory, byTokens),
    epilogue(trajectory),
  );
}

export function episodeView({ own, other, episodes, beside }, { nameOf, byTokens, onView, onBeside }) {
  const described = (one) => [nameOf(one.model), one.stage, one.mode, one.verdict].filter(Boolean).join(", ");
  const alone = episodes.length ? `Compare with ${counted(episodes.length, "other")}…` : "No other episode of this task";
  const picker = select(
    { id: "beside", "aria-label": "Compare with", disabled: !episodes.length, onchange: ({ target }) => onBeside(episodes.find((one) => one.id === target.value)) },
    [["", other ? "Show it alone" : alone], ...episodes.map((one) => [one.id, described(one)])],
    other?.id,
  );
  const view = (label, value) => h("button", { id: label, "aria-pressed": String(byTokens === value), onclick: () => onView(value) }, label);
  return [
    h("div.heading", h("h2.question", own.summary.question), picker, h("div.switch", view("Roles", false), view("Tokens", true))),
    beside && !other && h("p.muted", `${nameOf(beside)} has no stored episode of this task.`),
    h("div.columns", [own, other].map((one) => one && column(one, nameOf, byTokens))),
    byTokens && h("p.muted", "Blue tokens carry the loss. The more orange one is, the less likely the model found it."),
    h("p.muted", own.task_id && ["Task ", h("code", own.task_id), ", "], "id ", h("code", own.id)),
  ];
}
