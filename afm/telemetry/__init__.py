"""Metrics, traces and logs. Each is off until a setting turns it on."""
