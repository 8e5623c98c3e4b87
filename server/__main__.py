from vibegemm.server.cli import main

main(prog_name="vibegemm")
