from gpustream.cli.main import main

main(prog_name="gpustream")
