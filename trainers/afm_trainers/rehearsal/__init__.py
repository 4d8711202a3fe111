"""The quickstart's made-up world and its teacher, reached only through entry points."""
