"""The model and the search behind ``compile(peak=)``, which plans every tensor of a graph."""
