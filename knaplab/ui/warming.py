"""Run as a module, it compiles what the tabs need, in the order in which people meet them."""

from knaplab.formats.examples import example
from knaplab.peak import example_step, fit, search
from knaplab.solvers import dispatch
from knaplab.solvers.registry import SOLVERS
from knaplab.solving import frontier


def compile_all() -> None:
    for name in SOLVERS:
        dispatch.ready(name, True)
    frontier(example("vit-base")).at("30%")
    fit.Answer(fit.bundled_model("llama3.2-1b"), fit.Question(24 * 10**9, 2, 2048)).sentence()
    search(example_step("small-llama"), "25 MB", moves=100)


if __name__ == "__main__":
    compile_all()
