from tilefit.cli.app import run

run()
