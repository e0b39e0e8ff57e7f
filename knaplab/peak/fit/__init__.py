"""Will it fit? Answers for any batch and device, from traces of the real model.

question, variant          the dials, and those of them that change a step's operators
formulas, parts, template  a trace whose sizes are formulas, and whose layers repeat
configuration, families    a config.json, and whether the bundled templates cover it
models, finding, hub       a model by name or path: bundled, fetched, or traced in a worker
answer, routes, wording    the verdict, the changes that would fit, and both in words
"""

from knaplab.peak.fit.answer import Answer
from knaplab.peak.fit.loading import traced_model
from knaplab.peak.fit.models import Model, bundled_model, model_names
from knaplab.peak.fit.question import Question

__all__ = ["Answer", "Model", "Question", "bundled_model", "model_names", "traced_model"]
