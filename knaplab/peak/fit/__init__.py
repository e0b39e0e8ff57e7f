"""Will it fit? Answers for any batch and device, from traces of the real model.

question       the training set-up that is asked about
template       a trace whose sizes are formulas, and whose layers repeat
configuration  what is read from a config.json
families       the bundled templates, and the configurations that they cover
models         a configuration with its templates
estimate       the figures for one model and question
suggestions    changes that would make it fit
answer         the verdict in words, and the plan
loading        a model from a name or a path: bundled, fetched, or traced in a child process
"""

from knaplab.peak.fit.answer import Answer
from knaplab.peak.fit.loading import traced_model
from knaplab.peak.fit.models import Model, bundled_model, model_names
from knaplab.peak.fit.question import Question

__all__ = ["Answer", "Model", "Question", "bundled_model", "model_names", "traced_model"]
