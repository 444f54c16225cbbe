"""The tensor operations that the losses, layers and metrics share."""
