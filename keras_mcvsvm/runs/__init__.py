"""Stored runs, output directories and the feature cache."""
