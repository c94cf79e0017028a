// The frame of the page: icons, light and dark, and the drawer of a narrow screen.

import { byId, icon } from "./dom.js";

const THEME_NAME = "openagents theme";
const root = document.documentElement;

export function showDrawer(isOpen) {
  const hadFocus = byId("menu").ariaExpanded === "true" && byId("sidebar").contains(document.activeElement);
  byId("menu").ariaExpanded = String(isOpen);
  document.body.classList.toggle("drawer", isOpen);
  if (isOpen) byId("new-chat").focus();
  else if (hadFocus) byId("menu").focus();
}

for (const node of document.querySelectorAll("[data-icon]")) {
  node.prepend(icon(node.dataset.icon));
  node.title = node.ariaLabel ?? "";
}

root.style.colorScheme = localStorage.getItem(THEME_NAME) ?? "";
byId("theme").onclick = () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (root.style.colorScheme || system) === "dark" ? "light" : "dark";
  root.style.colorScheme = next === system ? "" : next; // back to following the system
  localStorage.setItem(THEME_NAME, root.style.colorScheme);
};

byId("skip").onclick = () => byId("message").focus();
byId("menu").onclick = () => showDrawer(true);
byId("backdrop").onclick = () => showDrawer(false);
byId("sidebar").addEventListener("click", (event) => event.target.closest("a") && showDrawer(false));
