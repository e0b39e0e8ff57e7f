"""The How it works tab: the algorithms, one step at a time."""
