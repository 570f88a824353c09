"""Planekeeper: controllers for Kubernetes control planes that run as pods."""
