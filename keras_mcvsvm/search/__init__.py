"""KerasTuner searches over lambda and the learning-rate schedule."""
