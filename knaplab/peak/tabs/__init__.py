"""The planner's tabs, which the dashboard shows after the lab's."""

TABS = {
    "Will it fit?": "knaplab.peak.tabs.fit.panel:FitPanel",
    "Peak": "knaplab.peak.tabs.peak.panel:PeakPanel",
}
