"""The commands that work on local files."""

import typer

from opweld.cli.inspect import inspect
from opweld.cli.optimize import optimize
from opweld.cli.passes import passes
from opweld.cli.recipes import WithLists, extract, match, recipe
from opweld.cli.verify import EXIT_CODES, verify

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(optimize)
app.command(epilog=EXIT_CODES)(verify)
app.command()(inspect)
app.command()(passes)
app.command(cls=WithLists)(extract)
app.command()(match)
app.command(cls=WithLists)(recipe)
