apiVersion: v2
name: llmguard
description: Workers, web pages, alert rules and dashboards for llmguard, a production monitor for LLM features.
type: application
version: 0.2.0
appVersion: 0.2.0
