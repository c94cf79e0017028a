// What the user is told before something that cannot be taken back.

import { confirm } from "./dialogs.js";
import { el } from "./dom.js";
import { briefArguments, count } from "./format.js";

/** Asks only if more is at stake than the turn's own answer. */
export async function confirmRewind({ calls, undone = [] }, laterTurns, lostFiles) {
  const names = lostFiles.map((file) => file.name || file.media_type).join(", ");
  const item = ({ tool, params }) => el("li", {}, el("b", {}, tool), " ", briefArguments(params));
  const warnings = [
    laterTurns > 0 && el("p", {}, `This drops the ${count(laterTurns, "later turn")} from the session.`),
    undone.length > 0 && [el("p", {}, "These calls will be undone:"), el("ul.effects", {}, undone.map(item))],
    calls.length > 0 && [
      el("p", {}, "These calls have already run, or may have, and will not be undone:"),
      el("ul.effects", {}, calls.map(item)),
    ],
    names && el("p", {}, `This page no longer holds ${names}, so the message goes without.`),
  ].filter(Boolean);
  return !warnings.length || confirm("Run again from here?", warnings, "Run again");
}

export function confirmDeletion(sessionId) {
  const text = el("p", {}, "The turns and state of ", el("b", {}, sessionId), " will be gone for good.");
  const effects = el("p.dim", {}, "What its tools did is not undone, except in an unfinished atomic run.");
  return confirm("Delete this session?", [text, effects], "Delete");
}
