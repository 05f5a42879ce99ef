"""Quantities and events computed from poses."""
