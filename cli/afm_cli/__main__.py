"""Lets `python -m afm_cli` run the afm command."""

from afm_cli.main import main

main()
