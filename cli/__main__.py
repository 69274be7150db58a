from tilefit.cli import main

main()
