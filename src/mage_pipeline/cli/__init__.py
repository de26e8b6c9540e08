"""The `mage-pipeline` command. Each module has a group of commands, and imports what is slow only when one runs."""

import typer

from mage_pipeline.cli import estimate, games, play, project, results, studies
from mage_pipeline.process import take_over

app = typer.Typer(
    help="The tools around the MAGE pipeline.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.callback()(lambda: take_over())
app.command()(project.init)
app.command()(project.check)
app.command()(project.schema)
app.command()(project.serve)
app.command()(project.export)
app.command()(estimate.estimate)
app.command("eval")(results.evaluate)
app.command()(results.bounds)
app.command()(results.report)
app.command()(results.compare)
app.command()(studies.study)
app.command()(studies.exploit)
app.command()(games.envs)
app.command()(games.check_env)
app.command()(play.play)
