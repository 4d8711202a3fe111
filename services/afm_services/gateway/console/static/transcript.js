// An episode's messages, and its segments: as the blocks that each role wrote, or as tokens with their mask.

import { h } from "./dom.js";
import { counted, percent } from "./format.js";

const AUTHORS = { prompt: "Prompt", forced: "Forced", model: "Model", tool: "Tool" };
const ROLES = { system: "System", user: "User", assistant: "Assistant", tool: "Tool" };
// As in afm.agent.dialects.blocks: a tag inside one of these is text.
const VERBATIM = ["tool_call", "code", "answer"];
const FOLD_CHARACTERS = 900;

/** Pairs of a role and its text. Only the dialects' own tags count. A block may be unclosed, or begun by an earlier segment. */
function blocksOf(text, tags) {
  const blocks = [["", ""]];
  for (const piece of text.split(/(<\/?\w+>)/)) {
    const [role] = blocks.at(-1);
    if (piece === `</${role}>`) blocks.push(["", ""]);
    else if (!tags.includes(piece) || VERBATIM.includes(role)) blocks.at(-1)[1] += piece;
    else if (piece[1] !== "/") blocks.push([piece.slice(1, -1), ""]);
    else if (blocks.length === 1) blocks.splice(0, 1, [piece.slice(2, -1), blocks[0][1]], ["", ""]);
    else blocks.at(-1)[1] += piece;
  }
  return blocks.map(([role, body]) => [role, body.trim()]).filter(([role, body]) => role || body);
}

/** Each line that is a whole call is shown by its tool and arguments. */
function callsOf(body) {
  return body.split("\n").map((line) => {
    try {
      const { name, arguments: given } = JSON.parse(line);
      const rows = Object.entries(given).map(([key, value]) => [h("dt", key), h("dd", prose(typeof value === "string" ? value : JSON.stringify(value)))]);
      return h("div.call", h("b", name.toString()), h("dl", rows));
    } catch {
      return prose(line);
    }
  });
}

const prose = (text) => h("pre", text);

function asRoles({ author, text }, tags) {
  return (author === "prompt" ? [["", text.trim()]] : blocksOf(text, tags)).map(([role, body]) =>
    h("div.block", { "data-role": role }, role && h("span.role", role.replaceAll("_", " ")), role === "tool_call" ? callsOf(body) : prose(body)),
  );
}

/** The less likely the model found a token, the stronger its colour. */
function asTokens({ text, tokens, logprobs }) {
  if (!tokens?.length) return h("pre.tokens", h("span", text));
  const chips = tokens.map((token, index) => {
    if (index >= logprobs.length) return h("span", token);
    const chance = Math.exp(logprobs[index]);
    return h("span", { title: `Probability ${percent(chance)}`, style: { "--surprise": `${Math.round(100 * (1 - chance))}%` } }, token);
  });
  return h("pre.tokens", chips);
}

export function segmentView(segment, tags, byTokens = false) {
  const { author, text, size } = segment;
  const content = byTokens ? asTokens(segment) : asRoles(segment, tags);
  const folds = author !== "model" && text.length > FOLD_CHARACTERS;
  // The question comes last in a prompt, and a result's best part first.
  const glimpse = author === "prompt" ? `…${text.trim().slice(-240)}` : `${text.trim().slice(0, 240)}…`;
  return h(
    "li.segment",
    { "data-author": author },
    h("div.author", h("b", AUTHORS[author]), h("span.mask", author === "model" ? "trained" : "masked"), size > 0 && h("span.muted", counted(size, "token"))),
    folds ? h("details", h("summary", counted(text.length, "character"), h("pre.muted", glimpse)), content) : content,
  );
}

/** One message of a conversation. Those that were given to the episode are not its work, so they are not trained. */
export function messageView({ role, content, reasoning, tool_calls = [], tool_call_id, name }, isGiven) {
  const author = role === "tool" ? "tool" : role === "assistant" && !isGiven ? "model" : "prompt";
  const part = (label, body) => h("div.block", { "data-role": label }, label && h("span.role", label.replaceAll("_", " ")), body);
  const said = content.length > FOLD_CHARACTERS && author !== "model" ? h("details", h("summary", counted(content.length, "character"), h("pre.muted", `${content.slice(0, 240)}…`)), prose(content)) : prose(content);
  return h(
    "li.segment",
    { "data-author": author, "data-message": role },
    h("div.author", h("b", ROLES[role]), [isGiven && "given", name, tool_call_id].map((note) => note && h("span.muted", note))),
    reasoning && part("reasoning", prose(reasoning)),
    content && part("", said),
    tool_calls.map((one) => part("tool_call", h("div.call", h("b", one.name), h("span.muted", ` ${one.id ?? ""}`), prose(one.arguments_json)))),
  );
}

/** What the segments do not say: why it stopped, which calls were refused, and what it read. */
export const epilogue = ({ stop_detail, tool_calls, sources }) => [
  stop_detail && h("p.notice", stop_detail),
  tool_calls.filter((one) => one.error).map((one) => h("p.notice", `The call of ${one.name || "a tool"} was not run: ${one.error}`)),
  sources.length > 0 && h("details.sources", h("summary", counted(sources.length, "source")), h("ul", sources.map(sourceItem))),
];

function sourceItem({ url, title }) {
  const isWeb = /^https?:\/\//i.test(url);
  return h("li", title, " ", isWeb ? h("a", { href: url, target: "_blank", rel: "noopener noreferrer" }, url) : h("span.muted", url));
}
