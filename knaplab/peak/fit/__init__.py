"""Will it fit? Answers for any batch and device, from traces of the real model.

question  the dials
formulas  a record whose sizes are polynomials in the batch, the tokens and LoRA's rank
models    a model's formulas: bundled, or traced in a worker
answer    the verdict, and what follows from it
"""

from knaplab.peak.fit.answer import Answer
from knaplab.peak.fit.models import Model, bundled_model, model_names, traced_model
from knaplab.peak.fit.question import Question

__all__ = ["Answer", "Model", "Question", "bundled_model", "model_names", "traced_model"]
