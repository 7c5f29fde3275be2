"""Typed requests: field rules, cross-field rules and normalising, all before any work."""
