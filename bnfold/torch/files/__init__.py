"""Open and write models, weights and inputs."""
