"""Records in, plotly figures out. No widgets and no state.

A figure is a plain dict, which `plotly.graph_objects.Figure` accepts. Building plotly's validated
objects would cost more than a whole move of a dial may.
"""
