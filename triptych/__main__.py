from triptych.cli import run

run()
