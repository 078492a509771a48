"""From recorded shots to a survey, and to the observation that a trained model takes."""
