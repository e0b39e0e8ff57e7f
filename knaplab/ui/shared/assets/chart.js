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
    tell(model, "plotly");
  }
  return window.knaplabPlotly.then((library) => (window.knaplabPlotlyLoaded = library));
}

function render({ model, el }) {
  el.classList.add("knap-chart");
  const plot = el.appendChild(document.createElement("div"));
  plot.setAttribute("role", "img");
  const library = plotly(model);
  const save = smallButton(el, "PNG", "Save this chart as a picture");
  save.onclick = async () => {
    const page = getComputedStyle(el).getPropertyValue("--jp-layout-color1").trim() || "white";
    const figure = { data: plot.data, layout: { ...plot.layout, paper_bgcolor: page } };
    const { width, height, title } = plot.layout;
    const filename = `knaplab-${title.text.toLowerCase().match(/[a-z0-9]+/g).slice(0, 10).join("-")}`;
    (await library).downloadImage(figure, { format: "png", width, height, scale: 2, filename });
  };
  let [waiting, told] = [false, null];

  async function draw() {
    const Plotly = await library;
    waiting = false;
    if (!el.clientWidth) return;
    const version = model.get("version");
    const figure = model.get("shown");
    save.setAttribute("aria-label", `Save as PNG: ${figure.layout?.title?.text ?? "Chart"}`);
    save.hidden = !figure.data?.length;
    await drawFigure(Plotly, el, plot, figure);
    if (version !== told) tell(model, { drawn: (told = version) });
  }

  // Only the newest figure is drawn, so a slow browser skips frames and never falls behind.
  function schedule() {
    el.style.height = `${model.get("shown").layout?.height ?? 0}px`;
    if (!waiting) setTimeout(draw);
    waiting = true;
  }

  const size = new ResizeObserver(schedule);
  const theme = new MutationObserver(() => setTimeout(schedule, 100));
  size.observe(el);
  theme.observe(document.body, { attributeFilter: ["data-jp-theme-light"] });
  model.on("change:shown", schedule);
  el.addEventListener("redraw", schedule);
  schedule();
  return () => {
    size.disconnect();
    theme.disconnect();
    library.then((Plotly) => Plotly.purge(plot));
  };
}
