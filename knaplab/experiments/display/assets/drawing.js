function wrapped(text, letters) {
  return text.match(new RegExp(`\\S.{0,${letters}}(?=\\s|$)|\\S+`, "g")) ?? [];
}

// On a phone, labels would run off the right edge.
function fitNarrowPage(data, layout) {
  if (layout.xaxis?.title?.text) layout.xaxis.title.text = wrapped(layout.xaxis.title.text, 36).join("<br>");
  for (const { type, label } of layout.shapes ?? []) {
    if (type === "rect" && label) label.text = wrapped(label.text, 14).join("<br>");
  }
  for (const trace of data.filter(({ textposition }) => ["middle right", "outside"].includes(textposition))) {
    trace.text = trace.text.map((text) => text.split("<br>").flatMap((line) => wrapped(line, 16)).map((line) => `\u00a0${line}`).join("<br>"));
    trace.cliponaxis = false;
    layout.margin.r = 56;
  }
}

// plotly neither wraps a title nor makes room for a second line.
function fitTitle(layout) {
  const lines = wrapped(layout.title.text, Math.floor((layout.width - 56) / 8.4));
  if (lines.length < 2) return;
  layout.title = { ...layout.title, text: lines.join("<br>"), pad: { t: 22, l: 2 }, font: { size: 13, weight: 600 } };
  layout.margin.t += 17 * (lines.length - 1);
}

// plotly draws every label that it is given, even where they touch. Returns whether any had to go.
function thinTicks(plot, axis) {
  const boxes = [...plot.querySelectorAll(".xtick text")].map((label) => label.getBoundingClientRect());
  if (!axis?.ticktext || axis.tickangle) return false;
  const touch = (step) => boxes.some((box, n) => n % step === 0 && box.right + 6 > boxes[n + step]?.left);
  let step = 1;
  while (touch(step)) step += 1;
  for (const key of ["tickvals", "ticktext"]) axis[key] = axis[key].filter((_, n) => n % step === 0);
  return step > 1;
}

// Draws into `plot`, in the width, colour and font of `frame`.
async function drawFigure(Plotly, frame, plot, figure) {
  const { data = [], layout = {} } = structuredClone(figure);
  const { color, fontFamily } = getComputedStyle(frame);
  layout.font = { color, family: fontFamily, size: 12 };
  layout.width = frame.clientWidth;
  for (const trace of data) {
    if (trace.type === "heatmap") trace.textfont = { ...trace.textfont, color };
    for (const [width, texts] of trace.meta?.shorterTexts ?? []) if (layout.width < width) trace.text = texts;
  }
  frame.classList.toggle("knap-timed", Boolean(layout.meta?.logAxis));
  followClock(frame, data, layout);
  plot.setAttribute("aria-label", layout.title?.text ?? "Chart");
  if (layout.title) fitTitle(layout);
  // A legend that needs a second row would run into the title.
  if (layout.width < 520 && layout.legend) layout.legend = { ...layout.legend, y: 0, yref: "container" };
  if (layout.width < 420) fitNarrowPage(data, layout);
  // An update would keep the margin that a hidden axis had claimed.
  const update = plot.layout?.yaxis?.visible === layout.yaxis?.visible;
  await Plotly[update ? "react" : "newPlot"](plot, data, layout, { displayModeBar: false, typesetMath: false });
  if (thinTicks(plot, layout.xaxis)) await Plotly.react(plot, data, { ...layout });
}
