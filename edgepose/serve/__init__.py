"""The HTTP service: a page, poses as JSON, health and metrics."""
