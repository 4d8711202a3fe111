"""Work on plain text: tokens, words, escaping, code fences and relevant passages."""
