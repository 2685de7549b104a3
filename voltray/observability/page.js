"use strict";

async function refresh() {
  try {
    const response = await fetch(location.pathname, { signal: AbortSignal.timeout(5000) });
    if (!response.ok) throw new Error(response.statusText);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    document.getElementById("gone").hidden = true;
    // Leave the page alone while the user selects something to copy.
    if (getSelection().isCollapsed) {
      const scrolled = [...document.querySelectorAll(".scroll")].map((card) => card.scrollLeft);
      document.title = fresh.title;
      document.querySelector("main").replaceWith(fresh.querySelector("main"));
      document.querySelectorAll(".scroll").forEach((card, index) => (card.scrollLeft = scrolled[index] ?? 0));
    }
  } catch {
    document.getElementById("gone").hidden = false;
  }
  setTimeout(refresh, 1000);
}

setTimeout(refresh, 1000);
