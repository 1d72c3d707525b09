"""`TrainingClient`: a run whose loop is the user's own."""
