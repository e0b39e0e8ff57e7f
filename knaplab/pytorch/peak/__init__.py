"""`compile(peak=)`: one graph, planned for its peak and then rehearsed."""
