from afm_cli.host.recipes import show_dry_run

__all__ = ["show_dry_run"]
