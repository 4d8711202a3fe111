// Asks a served model, and shows its episode as it is written.

import { ApiError, call, stream } from "./api.js";
import { badge, empty, field, fill, h, heading, select } from "./dom.js";
import { MODES, counted, dollars, duration } from "./format.js";
import { epilogue, segmentView } from "./transcript.js";

const MOST_KEPT = 20;

export async function playgroundPage({ parameters, signal }) {
  const { models, tags } = await call("served", {}, signal);
  if (!models.length) {
    return [heading("Playground"), empty("No model to ask yet", "Train one. It can be asked as soon as it is registered.", "afm init", "afm run")];
  }
  const answers = h("div.answers");
  const button = h("button.primary", "Ask");
  // It submits nothing, so it works whatever the fields hold.
  const stop = h("button.primary", { type: "button", hidden: true, onclick: () => asking.abort() }, "Stop");
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!asking) form.requestSubmit();
  };
  const question = h("textarea", { name: "question", rows: 3, required: true, autofocus: true, onkeydown, "aria-label": "Question", placeholder: "Ask a question. Enter sends it, and Shift+Enter starts a new line." });
  const inProduction = models.find((name) => !/[:@/]/.test(name));
  const form = h(
    "form.card.ask",
    { onsubmit },
    question,
    h(
      "div.filters",
      field("Model", select({ name: "model" }, models.map((name) => [name]), parameters.model ?? inProduction)),
      field("Mode", select({ name: "mode" }, [["", "Chosen by the model"], ...MODES.map((mode) => [mode])])),
      field("Temperature", h("input", { name: "temperature", type: "number", min: 0, max: 2, step: "any", placeholder: "Its own" })),
      button,
      stop,
    ),
  );
  let asking = null;

  async function onsubmit(event) {
    event.preventDefault();
    if (asking) return;
    const { model, mode, temperature } = Object.fromEntries(new FormData(form));
    const ask = { question: question.value, model, mode: mode || null, sampling: temperature ? { temperature: Number(temperature) } : {} };
    const card = h("article.card.episode");
    answers.prepend(card);
    answers.children[MOST_KEPT]?.remove();
    question.select();
    asking = new AbortController();
    [button.hidden, stop.hidden] = [true, false];
    await answer(card, ask, tags, AbortSignal.any([signal, asking.signal]));
    asking = null;
    if (document.activeElement === stop) question.focus();
    [button.hidden, stop.hidden] = [false, true];
  }

  const hint = h("p.muted", "A model knows only what it was taught. For the quickstart's model, try: ", h("code", "Kindly compute 738*46."));
  return h("div.narrow", heading("Playground"), form, hint, answers);
}

async function answer(card, ask, tags, signal) {
  const [status, transcript, ending] = [h("p.muted.wraps", { role: "status" }, "Waiting for the model…"), h("ol.transcript"), h("div")];
  fill(card, h("div.top", h("h3.question", ask.question), status), transcript, ending).setAttribute("aria-busy", "true");
  const started = performance.now();
  let [written, unfinished] = ["", null];
  try {
    for await (const events of stream("ask", { ask }, signal)) {
      for (const { text, mode, segment, result, error } of events) {
        written += text ?? "";
        if (error) throw new ApiError(error);
        if (mode) fill(status, ask.model, badge(mode));
        if (segment?.author === "model") [written, unfinished] = ["", unfinished?.remove()];
        if (segment && segment.author !== "prompt") transcript.append(segmentView(segment, tags));
        if (result) {
          const { usage } = result;
          const facts = [counted(usage.input_tokens + usage.output_tokens, "token"), counted(usage.tool_calls, "tool call"), dollars(usage.full_cost), duration((performance.now() - started) / 1000)];
          fill(status, result.model, badge(result.mode), result.stop_reason !== "answered" && badge(result.stop_reason), facts.join(" · "));
          return fill(ending, epilogue(result.trajectory));
        }
      }
      unfinished?.remove();
      unfinished = written ? transcript.appendChild(segmentView({ author: "model", text: written }, tags)) : null;
    }
    throw new ApiError("The answer broke off.");
  } catch (error) {
    fill(status, ask.model);
    fill(ending, h("p.notice", { role: "alert" }, signal.aborted ? "Stopped." : error.message));
  } finally {
    card.removeAttribute("aria-busy");
  }
}
