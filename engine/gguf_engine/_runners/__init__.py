"""The processes that run models, and how we talk to them."""
