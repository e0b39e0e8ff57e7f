const dark = matchMedia("(prefers-color-scheme: dark)").matches;
document.body.className = dark ? "knap-dark" : "knap-light";

for (const frame of document.querySelectorAll(".knap-chart")) {
  const figure = JSON.parse(frame.dataset.figure);
  const plot = frame.appendChild(document.createElement("div"));
  plot.setAttribute("role", "img");
  frame.style.height = `${figure.layout.height}px`;
  const draw = () => drawFigure(Plotly, frame, plot, figure);
  new ResizeObserver(() => setTimeout(draw)).observe(frame);
  frame.addEventListener("redraw", draw);
}

for (const bar of document.querySelectorAll("[data-seconds]")) clockControls(bar)(Number(bar.dataset.seconds));
