"""The proxy and replay, which send requests themselves."""
