// The registry, and one version with its gates, its alias's moves and its lineage.

import { call } from "./api.js";
import { badge, empty, h, heading, link, section, table, to } from "./dom.js";
import { bytes, count, moment, shortId } from "./format.js";
import { gateCard } from "./gate.js";

export const modelsPage = (page) => (page.name ? oneVersion(page) : allVersions(page));

const referenceOf = ({ model, version }) => `${model}:${version}`;
const aliasesOf = ({ aliases }) => aliases.map((alias) => h("span.badge", { "data-kind": "accent" }, alias));
const referenceLink = (reference) => link(to("models", reference), reference);

export const versionLink = (version) => h("span.together", referenceLink(referenceOf(version)), aliasesOf(version));

async function allVersions({ signal }) {
  const versions = await call("models", {}, signal);
  const rows = versions.map((one) => [
    versionLink(one),
    badge(one.decision) || h("span.muted", "none"),
    one.run && link(to("runs", one.run), one.run),
    one.stage,
    moment(one.created),
  ]);
  const list = rows.length
    ? table(["Version", "Latest gate", "Run", "Stage", "Registered"], rows)
    : empty("No models yet", "A run registers a version after each stage that trains.", "afm init", "afm run");
  return [heading("Models"), list];
}

async function oneVersion({ name, signal }) {
  const { version, lineage, moves, gates, decisions } = await call("model", { reference: name }, signal);
  const reference = referenceOf(version);
  const moved = moves.map((move) => [
    moment(move.created),
    move.alias,
    [move.from_version, move.to_version].map((number, index) => [
      index > 0 && " → ",
      number ? referenceLink(`${move.model}:${number}`) : "none",
    ]),
    badge(move.kind),
    move.reason || h("code", shortId(move.evidence)),
  ]);
  const decided = decisions.map((one) => [
    moment(one.time),
    one.promotion,
    one.point,
    [badge(one.decision), one.ending && h("small.muted", one.ending)],
    [one.reasons.join(". "), one.step && h("small.muted", canaryLine(one.step))],
  ]);
  return [
    heading(
      [reference, aliasesOf(version)],
      version.run && h("a.button", { href: to("runs", version.run) }, "Run"),
      h("a.button", { href: to("trajectories", "", { model: version.checkpoint }) }, "Trajectories"),
      h("a.button.primary", { href: to("playground", "", { model: reference }) }, "Ask it"),
    ),
    section("Gates", gates.length ? gates.map(gateCard) : empty("No gate has judged this version", "To run the gate of its recipe:", `afm promote ${reference}`)),
    decided.length > 0 && section("Promotions", table(["When", "Promotion", "Point", "Decision", "Why"], decided)),
    section("Lineage", lineageTable(lineage)),
    moved.length > 0 && section(`Alias moves of ${version.model}`, table(["When", "Alias", "Move", "By", "Evidence or reason"], moved)),
  ];
}

const canaryLine = ({ weight, candidate, incumbent }) =>
  `At ${weight}%: ${count(candidate.errors)} errors in ${count(candidate.requests)} requests, ` +
  `against ${count(incumbent.errors)} in ${count(incumbent.requests)}`;

/** Each artifact stands above all that it was made from. */
function lineageTable(lineage) {
  const byId = new Map(lineage.map((one) => [one.id, one]));
  const oldestFirst = new Set();
  const visit = (id) => {
    if (oldestFirst.has(id)) return;
    byId.get(id).parents.toReversed().forEach(visit);
    oldestFirst.add(id);
  };
  visit(lineage[0].id);
  const label = ({ kind, name, id }) => (name ? `${kind} ${name}` : `${kind} ${shortId(id)}`);
  const placeOf = ({ kind, name }) => name && ({ checkpoint: to("models", name), runs: to("funnel", name) })[kind];
  const rows = [...oldestFirst].reverse().map((id) => {
    const one = byId.get(id);
    const facts = Object.entries(one.labels).filter(([name]) => name !== "format").sort();
    return [
      h("b", placeOf(one) ? link(placeOf(one), label(one)) : label(one)),
      one.parents.map((parent) => label(byId.get(parent))).join(", "),
      facts.map((fact) => fact.join(" ")).join(", "),
      bytes(one.size),
      h("code", { title: id }, shortId(id)),
    ];
  });
  return table(["Artifact", "Made from", "Labels", "Size", "Id"], rows);
}
