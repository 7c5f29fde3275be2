"""Fits a conversation to a chat template: `probes` finds what the template needs, and `fixes` applies it."""
