"""Fill numba's cache for the tabs. A server runs this in a background process."""


def compile_all() -> None:
    """Compile in the order in which people meet the tabs. The server itself loads no numba."""
    from knaplab import example, frontier
    from knaplab.peak import example_step, fit, search
    from knaplab.solvers import dispatch
    from knaplab.solvers.registry import SOLVERS

    for name in SOLVERS:
        dispatch.ready(name, True)
    frontier(example("vit-base")).at("30%")
    fit.Answer(fit.bundled_model("llama3.2-1b"), fit.Question(24 * 10**9, 2, 2048)).sentence()
    search(example_step("small-llama"), "25 MB", moves=100)
