"""The commands, which parse, call and print. Each imports what is slow only when it runs, so that help is quick."""
