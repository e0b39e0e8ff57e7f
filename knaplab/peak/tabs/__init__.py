"""The planner's tabs, which the dashboard shows after the lab's."""

TABS = {"Peak": "knaplab.peak.tabs.peak.panel:PeakPanel"}
