// A race's clock: a replay of its stored samples, and the scale of its time axes. The controls keep a
// view, { seconds, words, isLog }, on the element that holds the charts, and each chart follows it.
const REPLAY_SECONDS = 10; // At most. The speed is a round number, so a replay takes 4 to 10 s.
const FRAME_MS = 50;

function replaySpeed(seconds) {
  const power = 10 ** Math.floor(Math.log10(seconds / REPLAY_SECONDS));
  const speed = [1, 2, 5, 10].map((step) => step * power).find((each) => each * REPLAY_SECONDS >= seconds);
  const times = Math.round(Math.max(speed, 1 / speed)).toLocaleString("en-US");
  return { speed, words: times === "1" ? "at real speed" : `${times}× ${speed < 1 ? "slower" : "faster"}` };
}

// The part of a line up to a moment, with a dot at its head.
function cutLine(trace, seconds) {
  const { x, y } = trace;
  const next = x.findIndex((at) => at > seconds);
  if (next < 0) return;
  // A trace with no points would leave the legend.
  if (next === 0) return Object.assign(trace, { x: [null], y: [null], name: trace.legendgroup });
  const head = y[next - 1] + ((y[next] - y[next - 1]) * (seconds - x[next - 1])) / (x[next] - x[next - 1]);
  Object.assign(trace, { x: [...x.slice(0, next), seconds], y: [...y.slice(0, next), head] });
  trace.marker = { ...trace.marker, size: [...Array(next).fill(0), 9] };
}

function followClock(frame, data, layout) {
  const view = frame.closest(".knap-clocked")?.view;
  if (!view || !layout.meta?.logAxis) return;
  if (view.seconds !== undefined) {
    layout.title.text = layout.title.text.replace("measured", `replay, ${view.words}`);
    for (const trace of data) {
      if (!trace.y.some((each) => typeof each === "string")) cutLine(trace, view.seconds);
      else {
        trace.text = trace.text.map((text, n) => (trace.x[n] > view.seconds ? "" : text));
        trace.x = trace.x.map((end) => Math.min(end, view.seconds));
      }
    }
  }
  if (!view.isLog) return;
  layout.xaxis = { ...layout.xaxis, ...layout.meta.logAxis, title: { ...layout.xaxis.title, ...layout.meta.logAxis.title } };
  for (const trace of data) trace.x = trace.x.map((at) => at || null);
}

// Fills `bar` with the controls. Returns a function that ends a replay, and sets the next one's length.
function clockControls(bar) {
  bar.classList.add("knap-clock");
  bar.innerHTML = `<button class="jupyter-button knap-small" title="Start all the solvers together, from their stored samples">Replay</button>
    <label>Time axis <select aria-label="Time axis"><option>linear</option><option>logarithmic</option></select></label>
    <span role="status" class="knap-note"></span>`;
  const [button, axis, status] = bar.querySelectorAll("button, select, span");
  let [length, timer, moment] = [0, null, {}];

  function show() {
    const scope = bar.closest(".knap-clocked");
    if (!scope) return;
    scope.view = { ...moment, isLog: axis.value !== "linear" };
    for (const chart of scope.querySelectorAll(".knap-timed")) chart.dispatchEvent(new Event("redraw"));
  }

  function stop() {
    clearInterval(timer);
    [timer, moment, button.textContent, status.textContent] = [null, {}, "Replay", ""];
    show();
  }

  function start() {
    const { speed, words } = replaySpeed(length);
    const began = performance.now();
    button.textContent = "End replay";
    status.textContent = `A replay, ${words}. The solvers were measured one after another.`;
    timer = setInterval(() => {
      moment = { seconds: (speed * (performance.now() - began)) / 1000, words };
      if (moment.seconds > 1.15 * length) stop();
      else show();
    }, FRAME_MS);
  }

  button.onclick = () => (timer ? stop() : start());
  axis.onchange = show;
  return (seconds) => {
    length = seconds;
    button.disabled = !seconds;
    stop();
  };
}
