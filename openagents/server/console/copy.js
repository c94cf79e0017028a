// The button that copies text.

import { byId, iconButton } from "./dom.js";

/** Browsers offer the clipboard only to HTTPS and loopback pages; elsewhere there is no button. */
export function copyButton(label, text) {
  if (!navigator.clipboard) return null;
  const node = iconButton("copy", label, async () => {
    await navigator.clipboard.writeText(text());
    byId("announcer").textContent = "Copied.";
    node.animate({ color: ["var(--good)", "var(--good)"], scale: [1.25, 1] }, 600);
  });
  return node;
}
