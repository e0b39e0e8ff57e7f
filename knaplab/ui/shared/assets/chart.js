// plotly.js is 5 MB, so the first chart on a page asks the kernel for it and the rest share it.
function plotly(model) {
  window.knaplabPlotly ??= new Promise((resolve, reject) => {
    window.knaplabPlotlyArrived = async (buffer) => {
      const stream = new Blob([buffer]).stream().pipeThrough(new DecompressionStream("gzip"));
      const source = await new Response(stream).text();
      try {
        // As a CommonJS module, so that it neither finds the page's loader nor is lost to it.
        const module = { exports: {} };
        new Function("module", "exports", "define", source)(module, module.exports, undefined);
        resolve(module.exports.react ? module.exports : window.Plotly);
      } catch (error) {
        reject(error);
      }
    };
  });
  model.on("msg:custom", (_, buffers) => window.knaplabPlotlyArrived(buffers[0]));
  // Asking again is for a kernel that was restarted before it could answer.
  if (!window.knaplabPlotlyLoaded && !(Date.now() - window.knaplabPlotlyAsked < 30000)) {
    window.knaplabPlotlyAsked = Date.now();
    model.send("plotly");
  }
  return window.knaplabPlotly.then((library) => (window.knaplabPlotlyLoaded = library));
}

function render({ model, el }) {
  el.classList.add("knap-chart");
  const plot = el.appendChild(document.createElement("div"));
  plot.setAttribute("role", "img");
  const library = plotly(model);
  let waiting = false;

  async function draw() {
    const Plotly = await library;
    waiting = false;
    if (!el.clientWidth) return;
    const { data = [], layout = {} } = structuredClone(model.get("figure"));
    const { color, fontFamily } = getComputedStyle(el);
    layout.font = { color, family: fontFamily, size: 12 };
    layout.width = el.clientWidth;
    for (const trace of data) if (trace.type === "heatmap") trace.textfont = { ...trace.textfont, color };
    plot.setAttribute("aria-label", layout.title?.text ?? "Chart");
    // An update would keep the margin that a hidden axis had claimed.
    const update = plot.layout?.yaxis?.visible === layout.yaxis?.visible;
    await Plotly[update ? "react" : "newPlot"](plot, data, layout, { displayModeBar: false, typesetMath: false });
  }

  // Only the newest figure is drawn, so a slow browser skips frames and never falls behind.
  function schedule() {
    el.style.height = `${model.get("figure").layout?.height ?? 0}px`;
    if (!waiting) setTimeout(draw);
    waiting = true;
  }

  const size = new ResizeObserver(schedule);
  const theme = new MutationObserver(() => setTimeout(schedule, 100));
  size.observe(el);
  theme.observe(document.body, { attributeFilter: ["data-jp-theme-light"] });
  model.on("change:figure", schedule);
  schedule();
  return () => {
    size.disconnect();
    theme.disconnect();
    library.then((Plotly) => Plotly.purge(plot));
  };
}

export default { render };
