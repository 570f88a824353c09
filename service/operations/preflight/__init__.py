"""Checks a policy against a cluster and forecasts its steps, for `plan`. Nothing is written."""
