"""One HTML file that shows runs with no network and no Python."""

import base64
import json
from collections.abc import Mapping, Sequence
from html import escape

from knaplab import formats
from knaplab.experiments import display
from knaplab.experiments.display import claims_table, markup, suite_views, sweep_charts, verdicts
from knaplab.experiments.display.style import Figure
from knaplab.experiments.experiment import Experiment, experiments, when
from knaplab.experiments.repeating import RUNS_FILE, repeating_code
from knaplab.experiments.run import Run, environment

# The browser itself then refuses every request, whatever a name in the data may hold.
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; "
    "img-src data: blob:"
)
_METHOD = (
    "Each solver ran in a worker process, after a warm-up. Peak RAM is resident memory above the "
    "warmed-up worker's. knaplab totalled every plan itself, and calls one optimal only where it "
    "proved that."
)


def report(runs: Sequence[Run]) -> bytes:
    """Render runs as a page."""
    parts = experiments(runs)
    title = escape(parts[0].title if len(parts) == 1 else f"{len(parts)} experiments")
    data = base64.b64encode(formats.dumps(runs, "json")).decode()
    page = f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>knaplab: {title}</title>
<style>{display.asset("style.css")}</style>
</head>
<body class="knap-light">
<main class="knap knap-report">
<h1>knaplab report</h1>
{markup.paragraph(_METHOD)}
<p><a download="{RUNS_FILE}" href="data:application/json;base64,{data}">Save the runs as JSON</a>,
to reopen them with knaplab.read_runs or in the dashboard.</p>
{"".join(_section(part, runs) for part in parts)}
</main>
<script>{display.plotly_source().decode()}</script>
<script>{"".join(map(display.asset, ["replay.js", "drawing.js", "report.js"]))}</script>
</body>
</html>
"""
    return page.encode(errors="replace")


def _section(part: Experiment, stored: Sequence[Run]) -> str:
    charts = list(map(_chart, part.charts()))
    machine = {"date": when(part.origin), **(part.origin.machine or environment())}
    table = markup.table(*part.table())
    seconds = max(run.seconds for run in part.runs)
    clock = f'<div data-seconds="{seconds:g}"></div>' if part.kind == "race" and seconds else ""
    first, last = (
        (table, suite_views.faults_html(part.runs)) if part.kind == "suite" else ("", table)
    )
    return f"""<section class="knap-clocked">
<h2>{escape(part.title)}</h2>
{markup.paragraph(part.sentence(), "lead")}
{markup.paragraph(part.warning(), "warning")}
{claims_table.as_html(findings) if (findings := part.findings()) else ""}
{first}
{clock}
<div class="knap-columns">{"".join(charts[:2])}</div>
{markup.paragraph(sweep_charts.KEY if part.kind == "sweep" else "")}
{"".join(charts[2:])}
{markup.paragraph(sweep_charts.MAP_KEY if part.kind == "sweep" and charts[2:] else "")}
{last}
<div>{verdicts.remarks_html(part.runs)}</div>
<div class="knap-columns">{_facts("Setting", part.settings())}{_facts("Machine", machine)}</div>
<h3>To repeat it</h3>
{markup.code(repeating_code([part], stored))}
</section>"""


def _chart(figure: Figure) -> str:
    return f'<div class="knap-chart" data-figure="{escape(json.dumps(figure))}"></div>'


def _facts(heading: str, facts: Mapping[str, str]) -> str:
    return markup.table((heading, "Value"), facts.items())
