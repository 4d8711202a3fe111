// The branches of a program's rollout. Each has a conversation and tools of its own, as a sub-agent does.

import { offeredTools } from "./calls.js";
import { h, muted } from "./dom.js";
import { counted } from "./format.js";

const MOST_OPEN = 4;
const GLIMPSE_CHARACTERS = 80;

/** The agent loop's branches share one conversation, which is the trajectory's. */
export const hasOwnConversations = ({ earlier_branches }) => earlier_branches.some(({ messages }) => messages);

/** The first message tells which agent it is, and the last one that was given tells what that was asked. */
function glimpseOf({ messages = [], given_messages = 0 }) {
  const given = messages.slice(0, given_messages).filter(({ content }) => content);
  const cut = ({ content }) => (content.length > GLIMPSE_CHARACTERS ? `${content.slice(0, GLIMPSE_CHARACTERS)}…` : content);
  return given.filter((_, index) => index === 0 || index === given.length - 1).map(cut).join(" → ");
}

function sizeOf({ segments }) {
  const sampled = segments.filter(({ author }) => author === "model");
  return `${counted(sampled.length, "turn")}, ${counted(sampled.reduce((sum, { size }) => sum + size, 0), "sampled token")}`;
}

/** A rollout can have a thousand branches, so `transcriptOf(branch)` is called only for those that are opened. */
export function branchViews(branches, transcriptOf) {
  return branches.map((branch, index) => {
    const open = branches.length <= MOST_OPEN || index === branches.length - 1;
    const summary = h("summary", h("b", `Branch ${index + 1} of ${branches.length}`), " ", muted(sizeOf(branch)), h("div.clipped.muted", glimpseOf(branch)));
    const draw = () => view.children.length === 1 && view.append(h("div", offeredTools(branch.tools ?? []), transcriptOf(branch)));
    const view = h("details.conversation", { open, ontoggle: draw }, summary);
    if (open) draw();
    return view;
  });
}
