// One stored trajectory, alone or beside another episode of its task.

import { call } from "./api.js";
import { branchViews, hasOwnConversations } from "./branches.js";
import { offeredTools } from "./calls.js";
import { badge, facts, h, link, select } from "./dom.js";
import { count, counted, duration, score, smallDollars } from "./format.js";
import { to } from "./session.js";
import { attachmentView, isInSteps, stepViews } from "./steps.js";
import { answers, epilogue, messageView, segmentView } from "./transcript.js";

const MAX_EPISODES = 200;
const USES = { trained: "training data", dropped: "left out of training: its group's rewards did not vary", held_out: "held out, not trained on" };
const TOKENS_LEGEND = "The model wrote the blue tokens. The more orange one is, the less likely the model found it.";
const NO_TOKENS = "This text is not split into tokens: the episode has no token ids or too many, or its tokenizer cannot be read.";

export const isGreedy = ({ evaluation }) => Boolean(evaluation?.endsWith("_greedy"));

export const modeBadge = ({ mode, forced_mode }) => (forced_mode ? h("span.badge", { "data-kind": forced_mode }, `forced ${forced_mode}`) : badge(mode));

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
  const alike = (one) => ["run", "attempt", "stage", "forced_mode"].every((name) => one[name] === own.summary[name]) && isGreedy(one) === isGreedy(own);
  const chosen = episodes.find((one) => one.id === other) ?? found[1].find(alike) ?? found[1][0];
  return { own, episodes, beside, other: chosen && (await call("trajectory", { id: chosen.id }, signal)) };
}

/** By roles, a conversation is its messages. The tags of a tag dialect say more than those do, so its own work stays as segments. */
function transcripts(trajectory, byTokens) {
  const { segments, earlier_branches, messages = [], given_messages = 0, attachments = [], dialect, use, tags } = trajectory;
  const list = (items) => h("ol.transcript", items);
  const views = (some) => some.map((segment) => segmentView(segment, tags, { byTokens, isTrained: use === "trained" }));
  const branches = [...earlier_branches, trajectory];
  if (hasOwnConversations(trajectory)) {
    const transcriptOf = ({ segments, messages = [], given_messages = 0 }) =>
      list(byTokens || !messages.length ? views(segments) : messages.map((message, index) => messageView(message, index < given_messages)));
    return [branchViews(branches, transcriptOf), !byTokens && list(attachments.map(attachmentView))];
  }
  if (messages.length && (!byTokens || !segments.length)) {
    if (isInSteps(trajectory)) return list(stepViews(trajectory));
    const own = dialect === "native" ? [] : segments.filter((segment) => segment.author !== "prompt");
    const shown = own.length ? messages.slice(0, given_messages) : messages;
    return list([shown.map((message, index) => messageView(message, index < given_messages)), views(own)]);
  }
  return branches.map((branch, index) => [branches.length > 1 && h("h4.branch", `Branch ${index + 1} of ${branches.length}`), list(views(branch.segments))]);
}

function column(trajectory, nameOf, byTokens) {
  const { summary, run, attempt, tools = [], part_scores = {}, expected_answers = [] } = trajectory;
  const hasTokens = summary.input_tokens + summary.output_tokens > 0;
  const parts = Object.entries(part_scores).map(([name, value]) => h("span.part", `${name} `, h("b", score(value))));
  return h(
    "article.card.episode",
    h(
      "div.top",
      h("h3.wraps", nameOf(summary), badge(trajectory.verdict), modeBadge(trajectory), trajectory.stop_reason !== "answered" && badge(trajectory.stop_reason)),
      facts({
        Run: attempt ? link(to("runs", run, { attempt }), `${run}/${attempt}`) : run,
        Stage: trajectory.stage,
        Environment: trajectory.environment,
        Use: USES[trajectory.use],
        Sampling: trajectory.sampling.temperature === 0 && "greedy",
        Tokens: hasTokens && `${count(summary.input_tokens)} in, ${count(summary.output_tokens)} out`,
        Cost: hasTokens && smallDollars(summary.full_cost),
        Time: trajectory.seconds > 0 && duration(trajectory.seconds),
        Context: trajectory.shortened && "shortened to fit",
      }),
      trajectory.verdict !== "unscored" && (parts.length > 0 || trajectory.score % 1 > 0) && facts({ Score: h("b", score(trajectory.score)), Parts: parts.length > 0 && h("span.wraps", parts) }),
    ),
    answers(trajectory, expected_answers),
    !hasOwnConversations(trajectory) && offeredTools(tools),
    transcripts(trajectory, byTokens),
    epilogue(trajectory),
  );
}

export function episodeView({ own, other, episodes, beside }, { nameOf, byTokens, onView, onBeside }) {
  const described = (one) => [nameOf(one), one.attempt && `${one.run}/${one.attempt}`, one.stage, one.forced_mode ? `forced ${one.forced_mode}` : one.mode, one.verdict].filter(Boolean).join(", ");
  const alone = episodes.length ? `Compare with ${counted(episodes.length, "other")}…` : "No other episode of this task";
  const picker = select(
    { id: "beside", "aria-label": "Compare with", disabled: !episodes.length, onchange: ({ target }) => onBeside(episodes.find((one) => one.id === target.value)) },
    [["", other ? "Show it alone" : alone], ...episodes.map((one) => [one.id, described(one)])],
    other?.id,
  );
  const view = (label, value) => h("button", { id: label, "aria-pressed": String(byTokens === value), onclick: () => onView(value) }, label);
  return [
    h("div.heading", h("h2.question", own.summary.question), picker, h("div.switch", view("Roles", false), view("Tokens", true))),
    beside && !other && h("p.muted", `${nameOf({ model: beside })} has no stored episode of this task.`),
    h("div.columns", [own, other].map((one) => one && column(one, nameOf, byTokens))),
    byTokens && h("p.muted", own.segments.some(({ tokens }) => tokens.length) ? TOKENS_LEGEND : NO_TOKENS),
    h("p.muted", own.task_id && ["Task ", h("code", own.task_id), ", "], "id ", h("code", own.id)),
  ];
}
