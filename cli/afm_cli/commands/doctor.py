"""The command `afm doctor`."""

import asyncio

import typer

from afm.core.exit_codes import ExitCode
from afm_cli.commands.options import AsJson, Home
from afm_cli.output.terminal import show, show_json

app = typer.Typer()


@app.command()
def doctor(as_json: AsJson = False, home: Home = None) -> None:
    """Check what works on this machine, and say how to fix what does not."""
    from afm.runtime.settings import load_settings
    from afm_cli.host.doctor import diagnose

    results = asyncio.run(diagnose(load_settings(home)))
    if as_json:
        show_json(results)
    else:
        for result in results:
            show(f"{'ok    ' if result.ok else 'FAILED'} {result.part}: {result.detail}")
            if result.remedy:
                show(f"       To mend it: {result.remedy}")
    raise typer.Exit(ExitCode.DONE if all(result.ok for result in results) else ExitCode.FAILED)
