"""The proxies of `proxy` (`reverse.py`) and of `run` (`forward.py`), and the relay that they share.

They work on bytes, with no HTTP client or server. `run` must pass on each byte and each close as it came, which those
do not allow. For `proxy` they cost several times the CPU, as `benchmarks/proxy.py` shows.
"""
