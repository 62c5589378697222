from gpusched_cli.main import app

app(prog_name="gpusched")
