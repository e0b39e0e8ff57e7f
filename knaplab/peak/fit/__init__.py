"""Will it fit? Answers for any batch and device, from traces of the real model."""

from knaplab.peak.fit.answer import Answer
from knaplab.peak.fit.loading import traced_model
from knaplab.peak.fit.models import Model, bundled_model, model_names
from knaplab.peak.fit.question import Question

__all__ = ["Answer", "Model", "Question", "bundled_model", "model_names", "traced_model"]
