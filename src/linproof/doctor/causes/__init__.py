"""The rules that find root causes. Each takes the facts, and yields the diagnoses that they support."""
