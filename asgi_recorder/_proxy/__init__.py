"""The proxies of `proxy` (`reverse.py`) and of `run` (`forward.py`), and the relay that they share.

They work on bytes, with no HTTP client or server, since `run` must pass on each byte and each close as it came. A
library would serve `proxy` alone, as a second relay that costs more: `benchmarks/proxy.py` has two such.
"""
