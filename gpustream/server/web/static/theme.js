// This runs before the page is drawn, so that the wrong theme never flashes at night.
"use strict";
{
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const apply = (chosen) => (root.dataset.theme = chosen || (system.matches ? "dark" : "light"));
  // A browser may refuse all storage. The choice then lasts as long as the page.
  const remembered = (theme) => {
    try {
      if (theme) localStorage.setItem("theme", theme);
      return localStorage.getItem("theme");
    } catch {
      return theme;
    }
  };
  apply(remembered());
  system.addEventListener("change", () => apply(remembered()));
  addEventListener("DOMContentLoaded", () => {
    const button = document.getElementById("theme");
    if (!button) return;
    button.hidden = false;
    button.onclick = () => apply(remembered(root.dataset.theme === "dark" ? "light" : "dark"));
  });
}
