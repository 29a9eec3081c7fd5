"use strict";
{
  const REFRESH_MS = 4000;
  // A page that refreshes is out of date sooner than one that never claimed to.
  const STALE_MS = { live: 2 * REFRESH_MS, still: 30000 };
  const byId = (id) => document.getElementById(id);
  let currentAt = Date.now();
  let failed = false;
  let submitting = false;

  // Replacing the content would take the focus, the selection or the open traceback away.
  function inUse(live) {
    const selection = getSelection();
    return (
      live.querySelector(":focus-visible, details[open], :is(a, button):active") ||
      (!selection.isCollapsed && selection.containsNode(live, true))
    );
  }

  // On a narrow screen a row wraps, and each cell shows its heading.
  function labelCells() {
    for (const table of document.querySelectorAll("#zm table")) {
      const headings = [...table.tHead.rows[0].cells].map((cell) => cell.textContent.trim());
      for (const cell of table.querySelectorAll("tbody td:not([colspan], :has(.zm-tools))")) {
        if (cell.textContent.trim()) cell.dataset.label = headings[cell.cellIndex];
      }
    }
  }

  function showStaleness() {
    const [notice, live] = [byId("zm-stale"), byId("zm-live")];
    let why = "";
    if (live) why = !byId("zm-refresh").checked ? "off" : inUse(live) ? "in-use" : failed && "failed";
    const wasHidden = notice.hidden;
    notice.hidden = !failed && Date.now() - currentAt < STALE_MS[live ? "live" : "still"];
    const time = new Date(currentAt).toLocaleTimeString();
    if (notice.querySelector("time").textContent !== time) notice.querySelector("time").textContent = time;
    for (const each of notice.querySelectorAll("[data-why]")) each.hidden = each.dataset.why !== why;
    if (wasHidden) uncoverFocus();
  }

  // The notice sticks to the bottom of the window, where it could hide what the keyboard is on.
  function uncoverFocus() {
    const [notice, focused] = [byId("zm-stale"), document.querySelector("#zm :focus-visible:not(section)")];
    if (!focused || notice.hidden || notice.contains(focused)) return;
    const [bar, box] = [notice.getBoundingClientRect(), focused.getBoundingClientRect()];
    if (box.bottom > bar.top && box.top < innerHeight) focused.scrollIntoView({ block: "center" });
  }

  async function refresh() {
    const live = byId("zm-live");
    const wanted = () => byId("zm-refresh").checked && !submitting && !inUse(live);
    if (wanted() && !document.hidden) {
      try {
        const askedAt = Date.now();
        const response = await fetch(location.href, { signal: AbortSignal.timeout(5 * REFRESH_MS) });
        const page = new DOMParser().parseFromString(await response.text(), "text/html");
        // An error page or the login page has no such element, and so ends up below.
        const fresh = page.getElementById("zm-live").childNodes;
        if (wanted()) {
          live.replaceChildren(...fresh);
          labelCells();
          currentAt = askedAt;
        }
        failed = false;
      } catch {
        failed = true;
      }
    }
    showStaleness();
    setTimeout(refresh, REFRESH_MS);
  }

  function setSubmitting(value) {
    submitting = value;
    byId("zm").setAttribute("aria-busy", value);
    byId("zm-busy").hidden = !value;
  }

  labelCells();
  if (byId("zm-stale")) {
    setInterval(showStaleness, 1000);
    // The browser scrolls to a newly focused element only after this event.
    addEventListener("focusin", () => requestAnimationFrame(uncoverFocus));
  }
  if (byId("zm-refresh")) {
    byId("zm-refresh").parentElement.hidden = false;
    setTimeout(refresh, REFRESH_MS);
  }

  byId("zm").addEventListener("submit", (event) => {
    if ((event.submitter?.formMethod || event.target.method) !== "post") return;
    if (submitting) event.preventDefault();
    setSubmitting(true);
  });
  // Going back, or stopping the request, returns to this page as it was left.
  addEventListener("pageshow", () => setSubmitting(false));
  addEventListener("keydown", (event) => event.key === "Escape" && setSubmitting(false));

  const [job, parameters] = [byId("id_job"), byId("id_payload_helptext")];
  if (job && parameters) {
    const showParameters = () => (parameters.textContent = job.selectedOptions[0]?.dataset.parameters);
    job.addEventListener("change", showParameters);
    addEventListener("pageshow", showParameters);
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
