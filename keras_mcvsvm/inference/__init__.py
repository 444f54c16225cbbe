"""What a trained model says about an image, defined once."""
