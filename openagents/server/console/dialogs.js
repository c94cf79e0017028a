// The questions that the page puts in a modal dialog.

import { button, el } from "./dom.js";

/** Resolves to whether it was accepted. */
function modal(title, content, accept, canCancel = true) {
  const cancel = canCancel && Object.assign(button("Cancel", () => dialog.close()), { autofocus: true });
  const form = el("form", {}, el("h2", {}, title), content, el("div.row", {}, cancel, accept));
  const dialog = el("dialog", { ariaLabel: title }, form);
  form.onsubmit = (event) => {
    event.preventDefault();
    dialog.close("accepted");
  };
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "accepted");
    };
  });
}

export function confirm(title, content, label) {
  return modal(title, content, el("button.danger", {}, label));
}

export async function askForKey(wasRefused) {
  // A header holds nothing but printable ASCII.
  const input = el("input", { type: "password", ariaLabel: "Key", required: true, pattern: "[ -~]+" });
  const content = [
    el("p.dim", {}, "Enter its OPENAGENTS_API_KEY, or your own token. It is kept until you close this tab."),
    wasRefused && el("p.problem", { role: "alert" }, "The server did not accept that key."),
    input,
  ];
  while (!(await modal("This server needs a key", content, el("button.primary", {}, "Connect"), false)));
  return input.value.trim();
}
