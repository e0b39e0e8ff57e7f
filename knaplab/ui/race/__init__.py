"""The Race tab: solvers measured on one problem."""
