"""Measures the coverage of the `asgi-recorder` command. `scripts/coverage` has each Python of its environment load it.

coverage's own way is a variable, which starts it in every child. That would change the programs whose imports, memory
and signals the tests examine, and would miss `run`, which they start with an empty environment.
"""

import os
import sys

if sys.orig_argv[1:3] == ["-m", "asgi_recorder"] or "".join(sys.orig_argv[1:2]).endswith("/bin/asgi-recorder"):
    import coverage

    root = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    # With `include` rather than a source, it does not list the files that were not run. The test processes do that.
    coverage.Coverage(
        f"{root}/.coverage", auto_data=True, config_file=f"{root}/pyproject.toml", include=f"{root}/asgi_recorder/*"
    ).start()
