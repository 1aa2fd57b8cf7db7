"""From frames to results: Predictor, and predicting on files."""
