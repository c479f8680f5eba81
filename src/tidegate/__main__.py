from tidegate.cli.main import main

main(prog_name="tidegate")
