"""General-purpose helpers. They depend on nothing else in llmguard."""
