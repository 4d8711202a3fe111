"""Answers a file of questions, in the forms of A²FM's inference script."""
