"""The two ways to serve the notebooks: Voila for the dashboard, and JupyterLab."""
