"use strict";
{
  const REFRESH_MS = 4000;
  const byId = (id) => document.getElementById(id);

  // Replacing the content would take the focus, the selection or the open traceback away.
  function inUse(live) {
    const selection = getSelection();
    return (
      live.querySelector(":focus-visible, details[open]") ||
      (!selection.isCollapsed && live.contains(selection.anchorNode))
    );
  }

  function replace(live, fresh) {
    const scrolled = [...live.querySelectorAll("section")].map((each) => each.scrollLeft);
    live.replaceChildren(...fresh.childNodes);
    live.querySelectorAll("section").forEach((each, n) => (each.scrollLeft = scrolled[n] ?? 0));
  }

  async function refresh() {
    const live = byId("zm-live");
    if (byId("zm-refresh").checked && !document.hidden && !inUse(live)) {
      try {
        const signal = AbortSignal.timeout(5 * REFRESH_MS);
        const response = await fetch(location.href, { signal });
        const page = new DOMParser().parseFromString(await response.text(), "text/html");
        // An error page or the login page has no such element, and so ends up below.
        if (!inUse(live)) replace(live, page.getElementById("zm-live"));
        byId("zm-stale").hidden = true;
      } catch {
        byId("zm-stale").hidden = false;
      }
    }
    setTimeout(refresh, REFRESH_MS);
  }

  if (byId("zm-refresh")) {
    byId("zm-refresh").parentElement.hidden = false;
    setTimeout(refresh, REFRESH_MS);
  }

  const all = byId("zm-all");
  if (all) {
    all.hidden = false;
    all.addEventListener("change", () => {
      for (const box of all.form.querySelectorAll("[name=_selected_action]")) {
        box.checked = all.checked;
      }
    });
  }
}
