"""Our solvers beside their peers, in one run, with every answer checked."""
