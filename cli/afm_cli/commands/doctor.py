"""afm doctor."""

import asyncio

import typer

from afm.core.exit_codes import ExitCode
from afm_cli.commands.options import AsJson, Home
from afm_cli.output.terminal import show, show_json

app = typer.Typer()


@app.command()
def doctor(as_json: AsJson = False, home: Home = None) -> None:
    """Say what works on this machine, and how to mend what does not."""
    from afm.runtime.settings import load_settings
    from afm_cli.host.doctor import diagnose

    findings = asyncio.run(diagnose(load_settings(home)))
    if as_json:
        show_json(findings)
    else:
        for finding in findings:
            show(f"{'ok    ' if finding.ok else 'FAILED'} {finding.part}: {finding.detail}")
            if finding.remedy:
                show(f"       To mend it: {finding.remedy}")
    raise typer.Exit(ExitCode.DONE if all(finding.ok for finding in findings) else ExitCode.FAILED)
