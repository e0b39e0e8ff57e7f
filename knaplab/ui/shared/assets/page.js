const PING_MS = 2000;
const PATIENCE_MS = 6000;
const REST_MS = 500; // A drag makes one entry in the browser's history, not hundreds.

// One ping is out at a time. If its answer comes at all, nothing was lost and the page can go on.
function watchConnection(model, el) {
  const notice = el.appendChild(document.createElement("div"));
  notice.className = "knap-error knap-connection";
  let asked = null;
  let isLost = false;

  function show(lost) {
    if (lost === isLost) return;
    isLost = lost;
    const tabs = document.querySelector(".knap-tabs");
    tabs.inert = lost;
    tabs.setAttribute("aria-disabled", lost);
    notice.replaceChildren();
    notice.role = lost ? "alert" : null;
    if (!lost) return;
    notice.append(
      "The connection to the server is lost, or it is too busy to answer. What you see may be out of date. " +
        "Reconnecting keeps your dials, and your results too if the server still has them. ",
    );
    smallButton(notice, "Reconnect", "Load this page again").onclick = async () => {
      const isUp = await fetch(location.origin + "/voila/static/voila.js", { method: "HEAD", cache: "no-store" }).catch(() => null);
      if (isUp) location.reload();
      else if (notice.childNodes.length < 3) notice.append(" The server is not running: start it with knaplab, then try again.");
    };
  }

  model.on("msg:custom", (message) => {
    if (message !== "pong") return;
    asked = null;
    show(false);
  });
  return setInterval(() => {
    if (asked !== null) return show(performance.now() - asked >= PATIENCE_MS - PING_MS / 4);
    asked = performance.now();
    tell(model, "ping");
  }, PING_MS / 2);
}

function followAddress(model) {
  let [timer, isFirst] = [0, true];
  const wasReloaded = sessionStorage.knaplabReloaded === "true";
  delete sessionStorage.knaplabReloaded;
  // The address has only the open tab's dials. A new kernel needs the others' too.
  const tabs = wasReloaded ? JSON.parse(sessionStorage.knaplabTabs ?? "{}") : {};
  sessionStorage.knaplabTabs = JSON.stringify(tabs);
  const restore = (isReload) => {
    clearTimeout(timer);
    isFirst = true;
    tell(model, { query: location.search.slice(1), isReload, tabs: isReload ? Object.values(tabs) : [] });
  };

  function write() {
    const query = new URLSearchParams(model.get("query"));
    const theme = new URLSearchParams(location.search).get("theme");
    if (theme) query.set("theme", theme);
    if (`?${query}` !== location.search) history[isFirst ? "replaceState" : "pushState"](null, "", `?${query}`);
    isFirst = false;
  }

  model.on("msg:custom", (message) => message === "restored" && write());
  model.on("change:query", () => {
    clearTimeout(timer);
    if (isFirst) return;
    timer = setTimeout(write, REST_MS);
    tabs[new URLSearchParams(model.get("query")).get("tab")] = model.get("query");
    sessionStorage.knaplabTabs = JSON.stringify(tabs);
  });
  addEventListener("popstate", () => restore(false));
  addEventListener("beforeunload", () => isFirst || write());
  restore(wasReloaded);
}

function render({ model, el }) {
  el.classList.add("knap-page");
  if (!document.body.dataset.voila) return; // JupyterLab has its own address and status.
  followAddress(model);
  const pings = watchConnection(model, el);
  return () => clearInterval(pings);
}
