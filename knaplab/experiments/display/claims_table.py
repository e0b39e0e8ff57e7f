"""The verdicts on the published claims, as the Scaling tab and the report show them."""

from collections.abc import Sequence

from knaplab.experiments.claims import CLAIMS, TIME_LIMIT, TIMING_RULE, Finding, finding_count
from knaplab.experiments.display import markup
from knaplab.units import format_seconds

_CREDIT = (
    "That solver, the window for short, is Jędrzej Maczan's (PyTorch pull request 160914). "
    "Its four claims are measured here at 1/100 of the reported scale, and on PyTorch's own grid."
)
OWN_SETTINGS = (
    "The check has its own problems, caps and solvers, and ignores the dials, except that a Time "
    f"limit above {TIME_LIMIT} s gives each run that long."
)
_VERDICTS = {True: "✓\u00a0holds", False: "✕\u00a0does\u00a0not\u00a0hold", None: "not decided"}


def as_html(findings: Sequence[Finding], *, is_running: bool = False) -> str:
    rows = []
    for claim, rule in CLAIMS.items():
        own = [(f.setting, _VERDICTS[f.holds], f.evidence) for f in findings if f.claim == claim]
        for place, cells in enumerate(own or [("", "not measured", "")]):
            rows.append((*(("", "") if place else (claim, rule)), *cells))
    whole = finding_count(findings[0].runs if findings else ())
    count = f"{len(findings)} of its {whole} measurements"
    stopped = f"This check was stopped after {count}, so the table is not complete."
    seconds = findings[0].runs[0].time_limit if findings else None
    limit = f" Here each run had {format_seconds(seconds)}." if seconds else ""
    return (
        markup.paragraph("The published claims for the sliding-window Hirschberg solver", "heading")
        + markup.paragraph("" if is_running or len(findings) >= whole else stopped, "warning")
        + markup.paragraph(OWN_SETTINGS + limit)
        + markup.table(("Claim", "Holds if", "Setting", "Verdict", "Measured"), rows)
        + markup.paragraph(f"{_CREDIT} {TIMING_RULE}")
    )


def as_lines(findings: Sequence[Finding]) -> list[str]:
    return [f"{f.claim} ({f.setting}): {_VERDICTS[f.holds]}. {f.evidence}." for f in findings]
