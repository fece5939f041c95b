"""Run queued jobs and periodic tasks, inside the application or in `llmguard worker`."""
