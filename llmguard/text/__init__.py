"""Parsers for natural-language text, Markdown and JSON. They do no I/O, apart from loading the lexicon."""
