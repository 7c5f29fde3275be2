"""Real model files for tests. Each is made once and kept in the example's cache folder."""

from example_app.demo_model import demo_model

__all__ = ["demo_model"]
