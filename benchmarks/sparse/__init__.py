"""The step with sparse embeddings."""
