"""Integrations with other libraries. Each needs its own extra, and none is loaded unasked."""
