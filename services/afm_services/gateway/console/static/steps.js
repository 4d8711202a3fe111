// An episode that acts on an environment or summarises its context: its messages in steps, with what was attached to each.

import { h, muted } from "./dom.js";
import { messageView } from "./transcript.js";

// As in afm.core.messages.
const [SUMMARISE, SUMMARISED] = ["summarise_context", "Your summary has replaced what came before it. Go on."];
const IMAGES = ["image/png", "image/jpeg"];
const MAX_DIFF_PARTS = 5000;

/** Its segments hold only the last branch, and not the user's messages, so it is shown by its messages in every dialect. */
export const isInSteps = ({ environment, earlier_branches }) => Boolean(environment) || earlier_branches.length > 0;

/** Runs of lines of one kind. Inside a hunk, a line that starts with `---` is a removed one, and no file's header. */
function diffParts(text) {
  const parts = [];
  let [old, fresh] = [0, 0];
  for (const line of text.replace(/\n$/, "").split("\n")) {
    const hunk = /^@@ -\d+(?:,(\d+))? \+\d+(?:,(\d+))? @@/.exec(line);
    let kind = hunk ? "hunk" : line[0] === "\\" ? "same" : "file";
    if (hunk) [old, fresh] = [Number(hunk[1] ?? 1), Number(hunk[2] ?? 1)];
    else if (line.startsWith("diff ")) [old, fresh] = [0, 0];
    else if (kind === "file" && (old > 0 || fresh > 0)) {
      kind = { "+": "added", "-": "removed" }[line[0]] ?? "same";
      if (kind !== "added") old -= 1;
      if (kind !== "removed") fresh -= 1;
    }
    if (parts.length >= MAX_DIFF_PARTS) kind = "same";
    if (parts.at(-1)?.kind === kind) parts.at(-1).lines.push(line);
    else parts.push({ kind, lines: [line] });
  }
  return parts;
}

/** An image is only ever the source of an `img`, under a type that holds no script. */
export function attachmentView({ name, media_type, content }) {
  const body = IMAGES.includes(media_type)
    ? h("img", { src: `data:${media_type};base64,${content}`, alt: name, loading: "lazy" })
    : media_type === "text/x-diff" && content
      ? h("pre.diff", diffParts(content).map(({ kind, lines }) => h("span", { "data-line": kind }, `${lines.join("\n")}\n`)))
      : h("pre", content || muted("Empty"));
  return h("li.attachment", h("details", { open: true }, h("summary", h("b", name), " ", muted("not shown to the model")), body));
}

/** A step is a call that the environment ran, or a reply. What was attached in it follows its result. */
export function stepViews({ messages, given_messages = 0, tools = [], attachments = [], environment }) {
  const own = new Set(tools.map(({ name }) => name));
  const latest = messages.findLastIndex(({ transient }) => transient);
  const left = [...attachments];
  const attachedUpTo = (step) => left.splice(0, left.findLastIndex((one) => one.step <= step) + 1).map(attachmentView);
  let [steps, branchesNext, calls] = [0, false, new Map()];

  const views = messages.map((message, index) => {
    const { role, content, tool_calls = [], tool_call_id } = message;
    const [isGiven, before] = [index < given_messages, steps];
    let shownUpTo = index === given_messages - 1 ? 0 : -1;
    if (role === "assistant") {
      const isStep = ({ name, error }) => !isGiven && own.has(name) && !error;
      calls = new Map(tool_calls.map((one) => [one.id, { name: one.name, step: isStep(one) ? ++steps : -1 }]));
      if (!isGiven && !tool_calls.length && content) steps += 1;
    } else if (!isGiven) shownUpTo = role === "tool" ? calls.get(tool_call_id)?.step : steps;
    branchesNext ||= role === "tool" && content === SUMMARISED && calls.get(tool_call_id)?.name === SUMMARISE;
    const branches = branchesNext && messages[index + 1]?.role !== "tool";
    if (branches) branchesNext = false;
    const step = environment && steps > before && (steps > before + 1 ? `steps ${before + 1} to ${steps}` : `step ${steps}`);
    return [
      messageView(message, isGiven, { step, isReplaced: message.transient && index < latest }),
      attachedUpTo(shownUpTo),
      branches && h("li.new-branch", "New branch: the summary stands for the work above"),
    ];
  });
  return [views, attachedUpTo(Infinity)];
}
