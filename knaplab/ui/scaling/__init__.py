"""The Scaling tab: sweeps, a map of winners, and the published claims."""
