"""One module for each subcommand that measures something.

A suite's docstring is its help. It has ``add_arguments(parser)``, and ``run(options, scratch)``,
which gets a temporary folder and yields each `Figure` as soon as it is measured.
"""
