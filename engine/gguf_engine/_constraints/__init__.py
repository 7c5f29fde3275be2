"""Checks schemas, patterns and grammars before llama.cpp compiles them on the thread that serves everyone. No I/O."""
