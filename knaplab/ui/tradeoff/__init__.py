"""The Trade-off tab: every budget of one problem."""
