"""Metrics, plots and reports from a classifier's predictions."""
