"""What a caller or a config.json says about a model. None of it concerns a step."""
