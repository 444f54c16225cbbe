"""The versions of the package, of its method and of its output directory format."""

VERSION = "0.4.0"
# Increment this whenever the same settings and data would produce a different result.
METHOD = 4
FORMAT = 4
