"""Converts a classifier to a SavedModel, an ONNX file or a LiteRT file."""
