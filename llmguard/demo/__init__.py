"""`llmguard demo`: a sample application with two workflows, a simulated provider, and the rollout of a bad prompt."""
