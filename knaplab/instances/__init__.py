"""Problems to try: seeded families and bundled models."""

from knaplab.instances.bundled import example, example_names
from knaplab.instances.families import FAMILIES, generate

__all__ = ["FAMILIES", "example", "example_names", "generate"]
