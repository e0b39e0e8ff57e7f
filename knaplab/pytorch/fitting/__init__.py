"""The traces behind `knaplab fit`.

primes    sizes that factor, so that one trace gives a formula for each
tracer    a configuration's model, and its templates
cutting   a trace into parts that repeat
bundling  the families' templates, which ship with knaplab
worker    a template for any other configuration, checked against a second trace
"""
